//! Checking the host names that a user has typed.

use gpudibs_pool::text;

use crate::context::Context;
use crate::failure::{Failure, Result};

pub fn check_host_names(context: &Context, names: &[String]) -> Result<()> {
    let known = || context.pool.settings.hosts.iter().map(|host| host.name.as_str());
    let Some(unknown) = names.iter().find(|name| known().all(|host| host != *name)) else { return Ok(()) };
    // A pool without any host has an error of its own.
    context.hosts()?;
    let nearest = text::nearest(unknown, known()).unwrap_or_default();
    Err(Failure::never_fits(format!("the pool has no host {unknown}"))
        .hint(format!("the nearest is {nearest}; `gpudibs gpus` lists them all")))
}
