//! The launcher, `gpudibs`: runs where the user types.

mod bulk;
mod cli;
mod clock;
mod code;
mod commands;
mod context;
mod dispatch;
mod failure;
mod faults;
mod follow;
mod helper;
mod interrupt;
mod job;
mod launch;
mod logs;
mod metrics;
mod notes;
mod output;
mod overview;
mod publish;
mod refusals;
mod request;
mod runners;
mod script_paths;
mod select;
mod selection;
mod sessions;
mod slurm;
mod snapshot;
mod ssh;
mod sweep;
mod table;
mod tally;
mod tend;
mod top;
mod triage;
mod unshared;
mod usage;
mod user_settings;

use std::process::ExitCode;

use clap::CommandFactory;

fn main() -> ExitCode {
    gpudibs_remote::sys::allow_waiting();
    commands::completions::answer_if_asked(cli::Cli::command);
    let cli = cli::parse();
    let is_run = matches!(cli.command, cli::Command::Run(_) | cli::Command::Shell(_));
    let submits = is_run || matches!(cli.command, cli::Command::Submit(_) | cli::Command::Batch(_));
    let (pool, began) = (cli.pool.clone(), gpudibs_pool::Timestamp::now());
    ExitCode::from(dispatch::dispatch(cli).unwrap_or_else(|failure| {
        if submits {
            refusals::note(pool, began);
        }
        output::report(&failure);
        if is_run { failure.exit_code_of_run() } else { failure.exit_code() }
    }))
}
