//! `gpudibs background`: the library's tasks that run apart from any command. Only the library starts this.

use std::path::Path;
use std::sync::Arc;

use gpudibs_client::failure::Result;
use gpudibs_client::{Client, Silent};
use gpudibs_pool::error_log;
use gpudibs_process::{roles, sys};

#[derive(clap::Args)]
pub struct Args {
    task: String,
    arguments: Vec<String>,
}

pub fn run(pool: &Path, args: &Args) -> Result<u8> {
    sys::close_inherited();
    error_log::start(roles::BACKGROUND, pool);
    let outcome = Client::open(pool, Arc::new(Silent))
        .and_then(|client| client.run_background_task(&args.task, &args.arguments));
    outcome.inspect_err(|failure| error_log::write(format!("{}: {failure}", args.task))).map(|()| 0)
}
