//! `gpudibs forward`

use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::follow::Follower;
use gpudibs_client::forward::{Forwarded, Forwarder, PortChoice, PortPair};
use gpudibs_client::job::Job;
use gpudibs_client::select;
use schemars::JsonSchema;
use serde::Serialize;

use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// An id, a start of its hex part, a name, or `last`
    job: String,
    /// The job's ports, each perhaps after the one that it is to have here [default: those that it listens on]
    #[arg(value_name = "[LOCAL:]PORT")]
    ports: Vec<PortPair>,
    /// For a job across hosts: the node, counted from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    node: usize,
}

/// What `forward` prints once the ports are there.
#[derive(Serialize, JsonSchema)]
pub struct ForwardList {
    forwards: Vec<Forwarded>,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let choice =
        if args.ports.is_empty() { PortChoice::Listening } else { PortChoice::Given(args.ports.clone()) };
    let (mut forwarder, job) =
        (Forwarder::new(session, choice, args.node)?, select::one(session, &args.job)?);
    if job.is_queued() {
        output::say(format!("waiting for {} to start", job.label()));
    }
    let (mut follower, mut has_forwarded) = (Follower::new(session, job, None)?, false);
    while !follower.catch_up()? {
        let forwards = forwarder.follow(&follower.job)?;
        forwards
            .iter()
            .for_each(|it| output::say(format!("{}; Ctrl-C ends that, and leaves the job", describe(it))));
        let is_first = !forwards.is_empty() && !std::mem::replace(&mut has_forwarded, true);
        match session.json {
            true if is_first => output::json(&ForwardList { forwards })?,
            true => {}
            false => forwards.iter().try_for_each(|forwarded| output::line(&forwarded.url))?,
        }
        follower.pause();
    }
    if !has_forwarded {
        return Err(Failure::failed(format!("there is nothing to forward: {}", follower.job.summary())));
    }
    output::say(follower.job.summary());
    Ok(0)
}

/// For `run` and `shell`, whose job goes on even if its ports cannot be had.
pub fn follow(forwarder: &mut Option<Forwarder>, job: &Job) {
    match forwarder.as_mut().map(|forwarder| forwarder.follow(job)) {
        Some(Ok(forwards)) => forwards.iter().for_each(|forwarded| output::say(describe(forwarded))),
        Some(Err(failure)) => {
            output::warn(format!("no port is forwarded: {failure}"));
            *forwarder = None;
        }
        None => {}
    }
}

fn describe(Forwarded { url, host, remote_port, .. }: &Forwarded) -> String {
    format!("{url} leads to port {remote_port} on {host}")
}
