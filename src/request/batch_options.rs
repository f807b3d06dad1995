//! The options that are about a batch as a whole.

use std::ffi::OsString;

use gpudibs_jobs::{Batch, environment};
use gpudibs_pool::{OsText, Pool, variables};
use gpudibs_remote::on_end;

use crate::context::absolute;
use crate::failure::Result;
use crate::sweep::MANY;

#[derive(Clone, clap::Args)]
pub struct BatchOptions {
    /// The batch that the jobs join. Each sweep makes a new one, by default with its own name
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new(), help_heading = MANY)]
    pub batch: Option<String>,
    /// Run at most N of the batch at once, on all hosts together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = MANY)]
    pub max_running: Option<u32>,
    /// Shell text to run once when the whole batch has ended
    #[arg(long, value_name = "SHELL TEXT", help_heading = MANY)]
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
    pub fn seal(&self, pool: &Pool, batch: &Batch) -> Result<()> {
        let Some(text) = self.on_batch_end.clone().filter(|text| !text.is_empty()) else { return Ok(()) };
        let mut environment = environment::portable();
        environment.insert(variables::ON_END.into(), text);
        batch.set_seal(OsText::new(absolute(".".as_ref())?), &environment)?;
        // The last job may have ended already.
        on_end::after_batch(pool, &batch.id);
        Ok(())
    }
}
