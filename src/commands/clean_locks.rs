//! `gpudibs clean-locks`

use gpudibs_client::backend::{CleanOptions, CleanReport, CleanedLockReport, HostFailure};
use gpudibs_client::failure::{Failure, Result};

use crate::output;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// Say what would be done, and do nothing
    #[arg(long)]
    dry_run: bool,
    /// On this host, also remove locks in doubt; if it cannot be reached, end your jobs there as lost
    #[arg(long, value_name = "HOST")]
    force: Vec<String>,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let report = session.clean(&CleanOptions { dry_run: args.dry_run, force: args.force.clone() })?;
    if session.json { output::json(&report) } else { print(&report) }?;
    if report.has_failed {
        return Err(Failure::failed("no host could be used").hint("`gpudibs doctor` gives the fix for each"));
    }
    Ok(0)
}

fn print(report: &CleanReport) -> Result<()> {
    let (removed, settled) =
        if report.dry_run { ("would remove", "would settle") } else { ("removed", "settled") };
    let describe = |lock: &CleanedLockReport| match (&lock.user, &lock.job_id) {
        (Some(user), Some(job)) => format!("the lock of {user}'s job {job}: {}", lock.reason),
        _ => format!("a lock: {}", lock.reason),
    };
    for lock in &report.removed {
        output::line(format!("{}: {removed} {}", lock.host, describe(lock)))?;
    }
    for lock in &report.kept {
        output::line(format!(
            "{0}: kept {1}; to remove it: gpudibs clean-locks --force {0}",
            lock.host,
            describe(lock)
        ))?;
    }
    for job in &report.settled {
        let reason = job.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        output::line(format!("{settled} job {} as {}{reason}", job.job_id, job.status))?;
    }
    for host in &report.revived {
        output::line(format!(
            "{host}: {} a runner, since your jobs wait and it had none at work",
            if report.dry_run { "would start" } else { "started" }
        ))?;
    }
    report.errors.iter().for_each(|HostFailure { host, error }| output::warn(format!("{host}: {error}")));
    // cron mails whatever is printed.
    if report.removed.is_empty()
        && report.kept.is_empty()
        && report.settled.is_empty()
        && report.revived.is_empty()
        && std::io::IsTerminal::is_terminal(&std::io::stderr())
    {
        output::say("nothing to clean");
    }
    Ok(())
}
