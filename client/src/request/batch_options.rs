//! The options that are about a batch as a whole.

use std::ffi::OsString;

use gpudibs_jobs::{Batch, environment, on_end};
use gpudibs_pool::{OsText, Pool, variables};

use crate::failure::Result;
use crate::paths::absolute;

/// Each field is the option of `gpudibs submit` that has its name.
#[derive(Clone, Default)]
pub struct BatchOptions {
    pub batch: Option<String>,
    pub max_running: Option<u32>,
    pub on_batch_end: Option<OsString>,
}

impl BatchOptions {
    pub fn or(self, other: BatchOptions) -> BatchOptions {
        BatchOptions {
            batch: self.batch.or(other.batch),
            max_running: self.max_running.or(other.max_running),
            on_batch_end: self.on_batch_end.or(other.on_batch_end),
        }
    }

    /// Says that the batch is complete, to whoever is to hear of its end.
    pub(crate) fn seal(&self, pool: &Pool, batch: &Batch) -> Result<()> {
        let Some(text) = self.on_batch_end.clone().filter(|text| !text.is_empty()) else { return Ok(()) };
        let mut environment = environment::portable();
        environment.insert(variables::ON_END.into(), text);
        batch.set_seal(OsText::new(absolute(".".as_ref())?), &environment)?;
        // The last job may have ended already.
        on_end::after_batch(pool, &batch.id);
        Ok(())
    }
}
