//! `gpudibs doctor`

use gpudibs_client::backend::{Finding, Level};
use gpudibs_client::failure::Result;
use gpudibs_policy::count;
use schemars::JsonSchema;
use serde::Serialize;

use crate::output::{self, BAD, CAUTION, GOOD};
use crate::render::table::{Table, cell, styled};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Also run a real CUDA job on each free GPU, and cancel it
    #[arg(long)]
    jobs: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct DoctorObject<'a> {
    /// No check has found a fault.
    ok: bool,
    pool: String,
    checks: &'a [Finding],
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let findings = session.diagnose(args.jobs)?;
    let is_ok = findings.iter().all(|finding| finding.status != Level::Fault);
    if session.json {
        output::json(&DoctorObject {
            ok: is_ok,
            pool: session.pool.path().display().to_string(),
            checks: &findings,
        })?;
    } else {
        print(&findings)?;
        let number = |level| findings.iter().filter(|finding| finding.status == level).count();
        output::line(format!(
            "{}, {}",
            count(number(Level::Fault), "fault"),
            count(number(Level::Warning), "warning")
        ))?;
    }
    Ok(u8::from(!is_ok))
}

/// A line for each host that is well, and for each problem.
pub fn print(findings: &[Finding]) -> Result<()> {
    let mut table = Table::default();
    for group in findings.chunk_by(|a, b| a.host == b.host) {
        let name = group[0].host.as_deref().unwrap_or("pool");
        let problems: Vec<_> = group.iter().filter(|finding| finding.status != Level::Ok).collect();
        if problems.iter().all(|finding| finding.status != Level::Fault) {
            let details = group.iter().filter(|finding| {
                finding.status == Level::Ok
                    && ["settings", "driver", "slurm", "jobs"].contains(&finding.check)
            });
            table.row([
                cell(name),
                styled(GOOD, "ok"),
                cell(details.map(|finding| finding.detail.as_str()).collect::<Vec<_>>().join("; ")),
            ]);
        }
        for finding in group.iter().filter(|finding| finding.check == "autostart") {
            table.row([cell(name), cell("note"), cell(&finding.detail)]);
        }
        for finding in problems {
            let level = if finding.status == Level::Fault {
                styled(BAD, "fault")
            } else {
                styled(CAUTION, "warning")
            };
            table.row([cell(name), level, cell(&finding.detail)]);
            table.row([
                cell(""),
                cell(""),
                cell(format!("fix: {}", finding.fix.as_deref().unwrap_or_default())),
            ]);
        }
    }
    table.print()
}
