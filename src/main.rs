//! The launcher, `gpudibs`: runs where the user types.

mod bulk;
mod cli;
mod clock;
mod code;
mod commands;
mod context;
mod failure;
mod follow;
mod helper;
mod interrupt;
mod job;
mod launch;
mod notes;
mod output;
mod overview;
mod runners;
mod select;
mod sessions;
mod slurm;
mod snapshot;
mod ssh;
mod table;
mod tally;
mod tend;
mod top;
mod unshared;
mod usage;
mod user_settings;

use std::process::ExitCode;

fn main() -> ExitCode {
    gpudibs_remote::sys::allow_waiting();
    commands::completions::answer_if_asked();
    let cli = cli::parse();
    let is_run = matches!(cli.command, cli::Command::Run(_) | cli::Command::Shell(_));
    ExitCode::from(commands::dispatch(cli).unwrap_or_else(|failure| {
        failure.report();
        if is_run { failure.exit_code_of_run() } else { failure.exit_code() }
    }))
}
