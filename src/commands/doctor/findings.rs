//! What `doctor` makes of the pool, and of each host's check-up.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use gpudibs_policy::{HostView, count};
use gpudibs_pool::Transport;
use gpudibs_pool::{Backend, Dir, Host, Pool, Timestamp, duration, random_hex, scratch};
use gpudibs_remote::checkup::{free_bytes, try_files};
use gpudibs_remote::logind::LogoutRisk;
use gpudibs_remote::protocol::Checkup;
use gpudibs_remote::unshared::Site;

use super::{Finding, Level};
use crate::failure::Result;
use crate::ssh::Trouble;
use crate::unshared;

/// Beyond this, signs of life look old when they are not.
const MOST_SKEW: Duration = Duration::from_secs(5);
const LITTLE_SPACE: u64 = 100 << 20;
const SET_CLOCK: &str = "turn on time synchronisation: sudo timedatectl set-ntp true";

#[derive(Default)]
pub struct Findings {
    pub all: Vec<Finding>,
    pub host: Option<String>,
    /// Which host showed each UUID first.
    cards: HashMap<String, String>,
}

impl Findings {
    pub fn ok(&mut self, check: &'static str, detail: impl Into<String>) {
        self.all.push(Finding {
            host: self.host.clone(),
            check,
            status: Level::Ok,
            detail: detail.into(),
            fix: None,
        });
    }

    pub fn problem(
        &mut self,
        status: Level,
        check: &'static str,
        detail: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.all.push(Finding {
            host: self.host.clone(),
            check,
            status,
            detail: detail.into(),
            fix: Some(fix.into()),
        });
    }

    pub fn of_pool(&mut self, pool: &Pool) {
        let (path, settings) = (pool.path().display(), &pool.settings);
        let hosts = if settings.backend == Backend::Slurm {
            "on Slurm".into()
        } else {
            count(settings.hosts.len(), "host")
        };
        self.ok("settings", format!("{path}, {hosts}"));
        for warning in &settings.warnings {
            self.problem(Level::Warning, "settings", warning, "correct or remove that key");
        }
        if let Some(command) = &settings.probe.command {
            self.ok(
                "settings",
                format!("GPUs are as probe.command says: {}", gpudibs_pool::text::clipped(command, 60)),
            );
        }
        self.of_files(try_files(pool).map_err(|error| error.to_string()));
        if let Ok(mode) = pool.locks().and_then(|locks| locks.metadata()).map(|about| about.mode())
            && (mode & 0o1000 != 0 || mode & 0o020 == 0)
        {
            self.problem(
                Level::Warning,
                "file system",
                "colleagues cannot take GPUs, or clear each other's dead locks, with this mode on locks/",
                format!(
                    "the pool's owner can run: chmod -t,{}+rwx {path}/locks",
                    if mode & 0o2000 == 0 { "go" } else { "g" }
                ),
            );
        }
        self.of_space(free_bytes(pool.path()), "the pool's disk");
        if settings.unshared_hosts().next().is_some() && which::which("rsync").is_err() {
            self.problem(
                Level::Fault,
                "rsync",
                "rsync is not installed on this machine",
                "install rsync here",
            );
        }
        if let Some(server_time) = file_server_time(pool) {
            self.of_clock("the file server's", server_time, Timestamp::now());
        }
        if scratch::open().is_none() {
            self.problem(
                Level::Warning,
                "ssh",
                "there is no private folder in which to keep connections warm",
                "set GPUDIBS_SCRATCH to a folder on this machine's own disk",
            );
        }
    }

    pub fn of_host(&mut self, host: &Host, checkup: Checkup, heard_at: Timestamp) {
        self.ok("ssh", "logged in");
        if checkup.has_bash {
            self.ok("helper", "runs");
        } else {
            self.problem(Level::Fault, "helper", "bash is not installed", "install bash");
        }
        self.of_files(checkup.files);
        match checkup.view {
            Ok(view) => self.of_cards(host, &view),
            Err(why) => self.problem(Level::Fault, "driver", why.clone(), Trouble::Fault(why).fix(host)),
        }
        self.of_clock("its", checkup.clock, heard_at);
        self.of_logout(host, checkup.logout);
    }

    pub fn of_site(&mut self, pool: &Pool, host: &Host, site: &Site) {
        let root = site.remote_root.to_string();
        self.ok("settings", format!("no shared disk, with its locks in {root}"));
        if !site.has_rsync {
            self.problem(
                Level::Fault,
                "rsync",
                "rsync is not installed there",
                format!("install rsync on {}", host.name),
            );
        }
        self.of_space(site.free_bytes, &format!("the disk of {root}"));
        unshared::note_root(pool, host, &site.remote_root);
        let mut others = unshared::roots_of_others(pool, host);
        let strangers = site.other_roots.iter().filter(|root| others.iter().all(|(_, known)| known != *root));
        others.extend(Vec::from_iter(strangers.map(|root| ("a job that runs there".into(), root.clone()))));
        for (who, theirs) in others.iter().filter(|(_, theirs)| *theirs != root) {
            self.problem(
                Level::Warning,
                "locks",
                format!("you do not share its locks with {who}: yours are in {root}, theirs in {theirs}"),
                "all must name one remote_root outside their homes, such as /var/lib/gpudibs",
            );
        }
    }

    fn of_space(&mut self, free_bytes: Option<u64>, disk: &str) {
        if let Some(free) = free_bytes.filter(|&free| free < LITTLE_SPACE) {
            let detail = format!("only {} MB are free on {disk}", free >> 20);
            self.problem(Level::Warning, "file system", detail, "make room: jobs write their logs there");
        }
    }

    fn of_files(&mut self, outcome: Result<(), String>) {
        match outcome {
            Ok(()) => self.ok("file system", "links and flock work"),
            Err(why) => self.problem(
                Level::Fault,
                "file system",
                why,
                "the pool needs a disk that you can write to, with hard links and flock, such as NFS",
            ),
        }
    }

    fn of_cards(&mut self, host: &Host, view: &HostView) {
        let models: Vec<&str> = view.cards.iter().map(|card| card.gpu.model()).collect();
        let groups: Vec<String> =
            models.chunk_by(|a, b| a == b).map(|group| format!("{} × {}", group.len(), group[0])).collect();
        if groups.is_empty() {
            self.problem(
                Level::Warning,
                "driver",
                "it has no GPU",
                "none, if it is meant for jobs with --gpus 0",
            );
        } else {
            self.ok("driver", groups.join(", "));
        }
        for gpu in view.cards.iter().filter(|card| !card.excluded).map(|card| &card.gpu) {
            if let Some(fault) = gpu.fault.as_ref().filter(|_| !view.has_slices_of(gpu)) {
                let fix = if gpu.mig {
                    "make MIG slices on it, or turn MIG off".into()
                } else {
                    format!("reset or replace it, or set exclude_gpus = [{}] in pool.toml", gpu.index)
                };
                self.problem(
                    Level::Warning,
                    "driver",
                    format!("GPU {} is not handed out: {fault}", gpu.index),
                    fix,
                );
            }
        }
        let readable = view.cards.iter().filter(|card| card.gpu.fault.is_none());
        if let Some(twin) =
            readable.filter_map(|card| self.cards.insert(card.gpu.uuid.clone(), host.name.clone())).last()
        {
            self.problem(
                Level::Warning,
                "driver",
                format!("it has the same GPUs as {twin}, which is safe but counts them twice"),
                "keep one of the two names in hosts.txt",
            );
        }
    }

    fn of_clock(&mut self, whose: &str, theirs: Timestamp, mine: Timestamp) {
        match (theirs.since(mine), mine.since(theirs)) {
            (ahead, _) if ahead > MOST_SKEW => self.problem(
                Level::Warning,
                "clock",
                format!("{whose} clock is {} ahead of this machine's", duration::format(ahead)),
                SET_CLOCK,
            ),
            (_, behind) if behind > MOST_SKEW => self.problem(
                Level::Warning,
                "clock",
                format!("{whose} clock is {} behind this machine's", duration::format(behind)),
                SET_CLOCK,
            ),
            _ => self.ok("clock", "agrees with this machine's"),
        }
    }

    fn of_logout(&mut self, host: &Host, risk: Option<LogoutRisk>) {
        let Some(risk) = risk else { return self.ok("logout", "jobs outlive a logout") };
        // Over ssh, the logout is the end of gpudibs's own connection.
        let is_fatal = risk != LogoutRisk::RemovesIpc && host.transport == Transport::Ssh;
        self.problem(
            if is_fatal { Level::Fault } else { Level::Warning },
            "logout",
            risk.to_string(),
            risk.fix(),
        );
    }
}

fn file_server_time(pool: &Pool) -> Option<Timestamp> {
    let name = format!(".clock-{}", random_hex());
    let stamp = |home: &Dir| {
        let time = home.touch(&name).and_then(|()| home.touched_at(&name));
        home.remove(&name).and(time)
    };
    pool.in_my_home(stamp).ok()?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_is_off_either_way_is_named() {
        let (mut findings, now) = (Findings::default(), Timestamp::now());
        findings.of_clock("its", now + Duration::from_secs(90), now);
        findings.of_clock("its", now, now + Duration::from_secs(90));
        let details: Vec<_> = findings.all.iter().map(|finding| finding.detail.as_str()).collect();
        assert_eq!(
            details,
            ["its clock is 1m30s ahead of this machine's", "its clock is 1m30s behind this machine's"]
        );
    }
}
