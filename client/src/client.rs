//! An open pool with its back end. What a user does with it is in the modules that add methods to [`Client`].

use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use gpudibs_pool::hosts;

use crate::backend::Backend;
use crate::backends;
use crate::context::Context;
use crate::events::Observer;
use crate::failure::{Failure, Kind, Result};
use crate::paths::absolute;

/// A clone is cheap, and may go to another thread.
#[derive(Clone)]
pub struct Client {
    context: Context,
    pub(crate) backend: Arc<dyn Backend>,
}

impl Client {
    pub fn open(pool: &Path, observer: Arc<dyn Observer>) -> Result<Client> {
        Client::with_backend(pool, observer, backends::open)
    }

    /// With this back end, whatever the pool's settings say.
    pub(crate) fn with_backend(
        pool: &Path,
        observer: Arc<dyn Observer>,
        backend: impl FnOnce(Context) -> Arc<dyn Backend>,
    ) -> Result<Client> {
        let context = Context::open(&absolute(pool)?, observer)?;
        Ok(Client { backend: backend(context.clone()), context })
    }

    /// The hosts in values such as `gpu01,gpu[04-06]`.
    pub(crate) fn hosts_named(&self, values: &[String]) -> Result<Vec<String>> {
        let names = hosts::expand_lists(values)?;
        self.backend.check_host_names(&names).map(|()| names)
    }

    /// Whether a refused request is worth making again: its probes were a pool's first, and have shown that NVIDIA is
    /// not the default there.
    pub(crate) fn was_for_wrong_vendor(&self, refusal: &Failure) -> bool {
        refusal.kind == Kind::Usage && self.backend.reconsider_vendor()
    }

    pub(crate) fn with_right_vendor<T>(&self, request: impl Fn() -> Result<T>) -> Result<T> {
        request()
            .or_else(|refusal| if self.was_for_wrong_vendor(&refusal) { request() } else { Err(refusal) })
    }
}

impl Deref for Client {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}
