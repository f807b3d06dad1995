//! A host's answer that may not have come yet.

use std::sync::{Arc, Mutex, PoisonError};

use super::error::HostError;

type Slot<T> = Arc<Mutex<Option<Result<T, HostError>>>>;

pub struct Pending<T>(Slot<T>);

/// The other end of a [`Pending`].
pub struct Answerer<T>(Slot<T>);

impl<T> Pending<T> {
    pub fn new() -> (Pending<T>, Answerer<T>) {
        let slot = Slot::default();
        (Pending(slot.clone()), Answerer(slot))
    }

    pub fn ready(answer: T) -> Pending<T> {
        Pending(Arc::new(Mutex::new(Some(Ok(answer)))))
    }

    /// Returns the answer once, as soon as it has come.
    pub fn take(&self) -> Option<Result<T, HostError>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl<T> Answerer<T> {
    pub fn give(self, answer: Result<T, HostError>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(answer);
    }
}
