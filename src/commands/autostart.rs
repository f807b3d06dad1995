//! `gpudibs autostart`

use gpudibs_client::backend::AutostartReport;
use gpudibs_client::failure::Result;
use schemars::JsonSchema;
use serde::Serialize;

use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Take the line out of your crontab again
    #[arg(long)]
    remove: bool,
    /// Only on these hosts
    #[arg(long, value_name = "H[,H]")]
    host: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct AutostartList<'a> {
    hosts: &'a [AutostartReport],
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let reports = session.set_autostart(&args.host, !args.remove)?;
    if session.json {
        output::json(&AutostartList { hosts: &reports })?;
    }
    for report in &reports {
        match &report.error {
            Some(error) => output::warn(format!("{}: {error}", report.host)),
            None if session.json => {}
            None if args.remove => {
                output::line(format!("{}: your crontab has no line for this pool", report.host))?
            }
            None => output::line(format!("{}: your crontab starts your queue after a reboot", report.host))?,
        }
    }
    Ok(reports.iter().any(|report| report.error.is_some()).into())
}
