//! `gpudibs top`

use std::io::{self, IsTerminal};
use std::time::Duration;

use gpudibs_policy::Needs;
use gpudibs_pool::duration;

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::overview::nodes;
use crate::top;

#[derive(clap::Args)]
pub struct Args {
    /// Only these hosts
    #[arg(long, value_name = "H[,H]")]
    host: Vec<String>,
    /// The time between two refreshes
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration::parse_positive)]
    interval: Duration,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    if context.json || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return Err(
            Failure::usage("top needs a terminal").hint("in a script, use `gpudibs gpus` and `gpudibs ls`")
        );
    }
    let needs = Needs { hosts: context.hosts_named(&args.host)?, ..Needs::default() };
    let hosts = match context.is_slurm() {
        true => nodes::reports(&context.pool, &needs)?
            .iter()
            .map(|node| context.pool.settings.host(&node.host))
            .collect(),
        false => context.hosts()?.iter().filter(|host| needs.allows_host(&host.name)).cloned().collect(),
    };
    let interval = if context.is_slurm() {
        args.interval.max(context.pool.settings.slurm.interval)
    } else {
        args.interval
    };
    // What can fail does so while there is a screen to say it on.
    context.helper()?;
    top::show(context, hosts, interval).map(|()| 0)
}
