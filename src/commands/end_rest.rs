//! `gpudibs end-rest`

use gpudibs_client::failure::Result;
use gpudibs_client::rests::RestReport;
use schemars::JsonSchema;
use serde::Serialize;

use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Only the GPUs of these hosts
    #[arg(value_name = "HOST")]
    hosts: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct RestList<'a> {
    rests: &'a [RestReport],
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let ended = session.end_rests(&args.hosts)?;
    if session.json {
        return output::json(&RestList { rests: &ended }).map(|()| 0);
    } else if ended.is_empty() {
        output::say("no card rests for you");
    }
    for rest in &ended {
        output::line(format!("{}, GPU {}: takes your jobs again", rest.host, rest.gpu_index))?;
    }
    Ok(0)
}
