//! `gpudibs doctor`

mod findings;
mod jobs;
mod slurm;

use gpudibs_policy::count;
use gpudibs_pool::{Hints, Timestamp};
use gpudibs_remote::protocol::{Reply, Request};
use serde::Serialize;

use self::findings::Findings;
use crate::context::Context;
use crate::failure::Result;
use crate::output::{self, BAD, CAUTION, GOOD};
use crate::sessions;
use crate::ssh::Trouble;
use crate::table::{Table, cell, styled};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Fault,
}

#[derive(Serialize)]
pub struct Finding {
    /// `None` for the pool itself.
    pub host: Option<String>,
    check: &'static str,
    pub status: Level,
    detail: String,
    fix: Option<String>,
}

#[derive(clap::Args)]
pub struct Args {
    /// Also run a real CUDA job on each free card, and cancel it
    #[arg(long)]
    jobs: bool,
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    if args.jobs && context.is_slurm() {
        return Err(crate::slurm::refuse("--jobs", "Slurm picks the cards"));
    }
    let mut findings = examine(context)?;
    for host in context.pool.settings.hosts.iter().filter(|host| args.jobs && host.enabled) {
        let mut of_jobs = Findings::default();
        jobs::check(context, host, &mut of_jobs)?;
        let end = findings
            .iter()
            .rposition(|finding| finding.host == of_jobs.host)
            .map_or(findings.len(), |last| last + 1);
        findings.splice(end..end, of_jobs.all);
    }
    let is_ok = findings.iter().all(|finding| finding.status != Level::Fault);
    if context.json {
        output::json(
            &serde_json::json!({"ok": is_ok, "pool": context.pool.path().display().to_string(), "checks": findings}),
        )?;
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

pub fn examine(context: &Context) -> Result<Vec<Finding>> {
    let mut findings = Findings::default();
    findings.of_pool(&context.pool);
    if context.is_slurm() {
        findings.host = Some("slurm".into());
        for finding in slurm::checkup(context) {
            match finding {
                Ok(detail) => findings.ok("slurm", detail),
                Err((detail, fix)) => findings.problem(Level::Fault, "slurm", detail, fix),
            }
        }
        return Ok(findings.all);
    }
    let hosts = context.hosts()?.iter().filter(|host| host.enabled);
    let questions: Vec<_> = hosts.map(|host| (host.clone(), Request::Checkup)).collect();
    let mut answers = Vec::new();
    sessions::ask_each(context, &questions, |at, answer| answers.push((at, answer, Timestamp::now())))?;
    answers.sort_by_key(|(at, ..)| *at);

    let mut hints = Hints::load(&context.pool);
    for (at, answer, heard_at) in answers {
        let host = &questions[at].0;
        findings.host = Some(host.name.clone());
        match answer.and_then(|reply| {
            if let Reply::Checkup(checkup) = reply { Ok(checkup) } else { Err(Trouble::OffTopic) }
        }) {
            Ok(checkup) => {
                match &checkup.view {
                    Ok(view) => hints.note_view(&host.name, view),
                    Err(_) => hints.note_lapse(&host.name, gpudibs_pool::Lapse::Silent),
                }
                checkup.unshared.iter().for_each(|site| findings.of_site(&context.pool, host, site));
                findings.of_host(host, checkup, heard_at);
            }
            Err(trouble) => {
                hints.note_lapse(&host.name, trouble.lapse());
                let is_helper = matches!(
                    trouble,
                    Trouble::NoPool(_)
                        | Trouble::OtherUser
                        | Trouble::NoAnswer(_)
                        | Trouble::Unfit { .. }
                        | Trouble::Fault(_)
                );
                findings.problem(
                    Level::Fault,
                    if is_helper { "helper" } else { "ssh" },
                    trouble.to_string(),
                    trouble.fix(host),
                );
            }
        }
    }
    hints.save(&context.pool);
    for host in context.hosts()?.iter().filter(|host| !host.enabled) {
        findings.host = Some(host.name.clone());
        findings.ok("settings", host.disabled_reason());
    }
    Ok(findings.all)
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
