//! The options for sweeps and batches.

use std::ffi::OsString;
use std::path::PathBuf;

use gpudibs_client::request::BatchOptions;
use gpudibs_client::sweep::SweepOptions;

pub const MANY: &str = "Many jobs";

#[derive(Clone, clap::Args)]
pub struct SweepArgs {
    /// One job for each value, filled in for {KEY}. A comma inside brackets, or written \, stays in its value
    #[arg(long, value_name = "KEY=A,B,C|KEY=1..5", help_heading = MANY)]
    sweep: Vec<String>,
    /// One job for each path that matches; ** matches a tree of folders
    #[arg(long, value_name = "KEY=GLOB", help_heading = MANY)]
    each: Vec<String>,
    /// One job for each row of a CSV or TSV file, whose header names the keys
    #[arg(long, value_name = "FILE", help_heading = MANY)]
    table: Vec<PathBuf>,
}

impl From<SweepArgs> for SweepOptions {
    fn from(args: SweepArgs) -> SweepOptions {
        SweepOptions { sweep: args.sweep, each: args.each, table: args.table }
    }
}

#[derive(Clone, clap::Args)]
pub struct BatchArgs {
    /// The batch that the jobs join. Each sweep makes a new one, by default with its own name
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new(), help_heading = MANY)]
    batch: Option<String>,
    /// Run at most N of the batch at once, on all hosts together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = MANY)]
    max_running: Option<u32>,
    /// Shell text to run once when the whole batch has ended
    #[arg(long, value_name = "SHELL TEXT", help_heading = MANY)]
    on_batch_end: Option<OsString>,
}

impl From<BatchArgs> for BatchOptions {
    fn from(args: BatchArgs) -> BatchOptions {
        BatchOptions { batch: args.batch, max_running: args.max_running, on_batch_end: args.on_batch_end }
    }
}
