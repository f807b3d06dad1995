//! The options of `submit`, `run` and `shell`.

use std::ffi::OsString;
use std::time::Duration;

use gpudibs_client::JobRequest;
use gpudibs_jobs::Warning;
use gpudibs_pool::duration;

use super::defaults::DefaultArgs;
use super::environment::EnvironmentArgs;
use super::gpus::GpuArgs;
use super::many::{BatchArgs, SweepArgs};
use super::resources::AllResourceArgs;

const QUEUE: &str = "When it may run, and what follows";

#[derive(Clone, clap::Args)]
pub struct JobArgs {
    #[command(flatten)]
    defaults: DefaultArgs,
    /// The program and its arguments, which arrive byte for byte
    #[arg(
        value_name = "PROGRAM [ARG]",
        trailing_var_arg = true,
        required_unless_present_any = ["cmd", "script"],
        conflicts_with = "cmd"
    )]
    argv: Vec<OsString>,
    /// Shell text for bash to run, in place of a program
    #[arg(long, value_name = "SHELL TEXT")]
    cmd: Option<OsString>,
    /// The job's name [default: from the command]
    #[arg(long)]
    name: Option<OsString>,
    /// The folder to run in [default: the current one]
    #[arg(long, value_name = "DIR")]
    workdir: Option<OsString>,
    /// Use only hosts that have this path, such as the job's interpreter or its data. Slurm's nodes are taken to have it
    #[arg(long, value_name = "PATH")]
    require: Vec<OsString>,
    /// End the job after this long, such as 90m, 2h30m or 1-12:00:00
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_positive)]
    time: Option<Duration>,
    /// End the job once all its GPUs have been idle for this long
    #[arg(long, value_name = "DURATION", value_parser = duration::parse_positive)]
    idle_timeout: Option<Duration>,
    /// How long the job gets to save after TERM, at a cancel, a time limit or a pre-emption [default: the pool's, or 35s]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    grace: Option<Duration>,
    /// Send this signal so long before the time limit, and at a pre-emption, such as USR1@10m
    #[arg(long, value_name = "SIGNAL@DURATION")]
    signal: Option<Warning>,
    /// Run from a copy of the code as it is now
    #[arg(long)]
    snapshot: bool,
    /// A result that the job writes into its workdir, to be kept when it ends. What it writes to {gpudibs.output} needs none
    #[arg(long, value_name = "GLOB")]
    artifact: Vec<OsString>,

    /// Queue it on hold, until `gpudibs release`
    #[arg(long, help_heading = QUEUE)]
    hold: bool,
    /// Start no earlier than this, such as 22:00, 'tomorrow 09:00' or 'in 2h'
    #[arg(long, value_name = "TIME", help_heading = QUEUE)]
    at: Option<String>,
    /// Among your own waiting jobs, higher goes first
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true, help_heading = QUEUE)]
    priority: i32,
    /// Start only once that job or sweep has completed; if it does not, this one is skipped
    #[arg(long, value_name = "JOB", help_heading = QUEUE)]
    after_ok: Vec<String>,
    /// Start only once that job or sweep has ended, in any way
    #[arg(long, value_name = "JOB", help_heading = QUEUE)]
    after_any: Vec<String>,
    /// Try again up to N times if it fails, runs out of memory or time, or is lost
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(0..=1000), help_heading = QUEUE)]
    retries: u32,
    /// Queue it again up to N times when its time is up, or when it exits after its --signal
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(0..=1000), help_heading = QUEUE)]
    resumes: u32,
    /// Shell text to run once when the job has ended
    #[arg(long, value_name = "SHELL TEXT", help_heading = QUEUE)]
    on_end: Option<OsString>,

    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    resources: AllResourceArgs,
    #[command(flatten)]
    sweep: SweepArgs,
    #[command(flatten)]
    batch: BatchArgs,
    #[command(flatten)]
    environment: EnvironmentArgs,
}

impl From<JobArgs> for JobRequest {
    fn from(args: JobArgs) -> JobRequest {
        JobRequest {
            defaults: args.defaults.0,
            argv: args.argv,
            cmd: args.cmd,
            name: args.name,
            workdir: args.workdir,
            require: args.require,
            time: args.time,
            idle_timeout: args.idle_timeout,
            grace: args.grace,
            signal: args.signal,
            resumes: args.resumes,
            snapshot: args.snapshot,
            artifact: args.artifact,
            hold: args.hold,
            at: args.at,
            priority: args.priority,
            after_ok: args.after_ok,
            after_any: args.after_any,
            retries: args.retries,
            on_end: args.on_end,
            gpus: args.gpus.into(),
            resources: args.resources.into(),
            sweep: args.sweep.into(),
            batch: args.batch.into(),
            environment: args.environment.into(),
            ..JobRequest::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::Args;
    use gpudibs_client::request::OPTIONS;

    use super::*;

    #[test]
    fn every_option_has_a_key_in_a_job_file() {
        let command = JobArgs::augment_args(clap::Command::new("job"));
        let options = command.get_arguments().filter(|it| !it.is_hide_set());
        let options = options.filter_map(clap::Arg::get_long_and_visible_aliases).flatten();
        assert_eq!(BTreeSet::from_iter(options), OPTIONS.iter().map(|(name, _)| *name).collect());
    }
}
