//! `gpudibs exec`

use std::ffi::OsString;

use gpudibs_client::failure::{Failure, RUN_FAULT, Result};
use gpudibs_client::follow::Follower;
use gpudibs_client::select;
use gpudibs_jobs::State;
use gpudibs_pool::OsText;
use gpudibs_protocol::terminal::ExecCommand;

use crate::session::Session;
use crate::{attached, interrupt, output};

#[derive(clap::Args)]
pub struct Args {
    /// An id, a start of its hex part, a name, or `last`
    job: String,
    /// The program and its arguments, which arrive byte for byte [default: your $SHELL]
    #[arg(value_name = "PROGRAM [ARG]", trailing_var_arg = true, conflicts_with = "cmd")]
    argv: Vec<OsString>,
    /// Shell text for bash to run, in place of a program
    #[arg(long, value_name = "SHELL TEXT")]
    cmd: Option<OsString>,
    /// For a job across hosts: the node, counted from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    node: usize,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    if session.json {
        return Err(Failure::usage("exec passes its command's output on, and prints no JSON"));
    }
    let mut follower = Follower::new(session, select::one(session, &args.job)?, None)?;
    // Until its setup and activation are over, the job does not have its environment.
    if let State::Starting(_) = follower.job.state {
        output::say(format!("waiting for the setup of {}", follower.job.label()));
    }
    while !follower.catch_up()? && matches!(follower.job.state, State::Starting(_)) {
        follower.pause();
    }
    let for_bash = args.cmd.iter().flat_map(|text| ["bash".into(), "-c".into(), "--".into(), text.clone()]);
    let command = ExecCommand {
        words: for_bash.chain(args.argv.clone()).map(OsText).collect(),
        terminal: attached::has_terminal().then(|| std::env::var("TERM").unwrap_or("dumb".into())),
    };
    let link = session.exec(&follower.job, args.node, &command)?;
    interrupt::catch_any_end();
    match attached::relay(link)? {
        Some(code) => Ok(code.try_into().unwrap_or(RUN_FAULT)),
        None if interrupt::is_pressed() => Ok(Failure::interrupted().exit_code()),
        None => {
            Err(Failure::failed("the command was cut off: the job is ending, or the connection has dropped"))
        }
    }
}
