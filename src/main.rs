//! The launcher, `gpudibs`: runs where the user types.

mod attached;
mod cli;
mod commands;
mod dispatch;
mod help;
mod interrupt;
mod options;
mod output;
mod render;
mod session;
mod top;

use std::process::ExitCode;

use clap::CommandFactory;
use gpudibs_process::programs::{self, Program};

fn main() -> ExitCode {
    programs::identify_as(Program::Launcher);
    gpudibs_process::sys::allow_waiting();
    commands::completions::answer_if_asked(cli::Cli::command);
    let cli = cli::parse();
    let is_run = matches!(cli.command, cli::Command::Run(_) | cli::Command::Shell(_));
    let submits = is_run || matches!(cli.command, cli::Command::Submit(_) | cli::Command::Batch(_));
    let exits_as_its_command = is_run || matches!(cli.command, cli::Command::Exec(_));
    let (pool, json, began) = (cli.pool.clone(), cli.json, gpudibs_pool::Timestamp::now());
    ExitCode::from(dispatch::dispatch(cli).unwrap_or_else(|failure| {
        if submits {
            cli::note_refusal(pool, began);
        }
        output::report(&failure);
        if json {
            output::report_as_json(&failure);
        }
        if exits_as_its_command { failure.exit_code_of_run() } else { failure.exit_code() }
    }))
}
