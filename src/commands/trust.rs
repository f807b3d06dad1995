//! `gpudibs trust`

use std::path::PathBuf;

use gpudibs_client::defaults::set_trust;
use gpudibs_client::failure::Result;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// A gpudibs.toml, or a folder that it serves
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Trust it no longer
    #[arg(long)]
    revoke: bool,
}

pub fn run(args: &Args, json: bool) -> Result<u8> {
    let report = set_trust(&args.path, !args.revoke)?;
    if json {
        return output::json(&report).map(|()| 0);
    } else if args.revoke {
        return output::line(format!("no longer trusted: {}", report.path)).map(|()| 0);
    }
    output::line(format!("trusted, until it changes: {}", report.path))?;
    for key in &report.keys {
        output::line(format!("  line {}: {} {}", key.line, key.key, key.values.join(", ")).trim_end())?;
    }
    Ok(0)
}
