//! `gpudibs top`

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::{Client, Silent};
use gpudibs_pool::duration;

use crate::session::Session;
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

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    if session.json || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return Err(
            Failure::usage("top needs a terminal").hint("in a script, use `gpudibs gpus` and `gpudibs ls`")
        );
    }
    // Nothing may be printed while the screen is in use, so this client reports no events.
    let client = Client::open(session.pool.path(), Arc::new(Silent))?;
    let gpus = client.watch_gpus(&args.host, args.interval)?;
    top::show(client, gpus).map(|()| 0)
}
