//! The thread that works for one host without the shared disk, since rsync and the host's answers both block.

use std::io::{PipeWriter, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, SendError, Sender};

use gpudibs_pool::Host;

use super::host::SyncedHost;
use crate::backends::hosts::ssh::{HostError, Pending};
use crate::context::Context;

type Task = Box<dyn FnOnce(Result<&mut SyncedHost, HostError>) + Send>;

/// The thread ends when this is dropped and its tasks are done.
pub struct Worker {
    tasks: Sender<Task>,
    /// Counts the unfinished tasks: each holds a clone.
    unfinished: Arc<()>,
}

impl Worker {
    /// A byte is written to `wakeup` after each task.
    pub fn start(context: &Context, host: &Host, wakeup: Arc<PipeWriter>) -> Worker {
        let ((tasks, received), context, host) = (mpsc::channel::<Task>(), context.clone(), host.clone());
        std::thread::spawn(move || {
            let mut synced = SyncedHost::new(&context, &host);
            for task in received {
                task(synced.as_mut().map_err(|error| error.clone()));
                // This fails only when nobody waits for the answer any more.
                let _ = (&*wakeup).write(b"!");
            }
        });
        Worker { tasks, unfinished: Arc::default() }
    }

    pub fn run<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut SyncedHost) -> Result<T, HostError> + Send + 'static,
    ) -> Pending<T> {
        let ((pending, answerer), mark) = (Pending::new(), self.unfinished.clone());
        let task: Task = Box::new(move |host| {
            answerer.give(host.and_then(work));
            drop(mark);
        });
        if let Err(SendError(task)) = self.tasks.send(task) {
            task(Err(HostError::Fault("the thread that works for it has died".into())));
        }
        pending
    }

    pub fn is_busy(&self) -> bool {
        Arc::strong_count(&self.unfinished) > 1
    }
}
