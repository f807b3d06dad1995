//! What `doctor` has found, and the checks that serve for a pool and for a host alike.

use std::time::Duration;

use gpudibs_pool::error_log::RecentErrors;
use gpudibs_pool::{Timestamp, duration};
use schemars::JsonSchema;
use serde::Serialize;

/// With a larger clock skew than this, fresh heartbeats look stale.
const MOST_SKEW: Duration = Duration::from_secs(5);

const LITTLE_SPACE: u64 = 100 << 20;

const SET_CLOCK: &str = "turn on time synchronisation: sudo timedatectl set-ntp true";

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Fault,
}

#[derive(Serialize, JsonSchema)]
pub struct Finding {
    /// `None` for the pool itself.
    pub host: Option<String>,
    pub check: &'static str,
    pub status: Level,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Default)]
pub struct Findings {
    /// Those about one host stand together.
    pub all: Vec<Finding>,
    /// The host that the next findings are about. `None` for the pool itself.
    pub host: Option<String>,
}

impl Findings {
    pub fn ok(&mut self, check: &'static str, detail: impl Into<String>) {
        self.add(Finding {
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
        self.add(Finding {
            host: self.host.clone(),
            check,
            status,
            detail: detail.into(),
            fix: Some(fix.into()),
        });
    }

    fn add(&mut self, finding: Finding) {
        let last_of_host = self.all.iter().rposition(|other| other.host == finding.host);
        self.all.insert(last_of_host.map_or(self.all.len(), |last| last + 1), finding);
    }

    pub(crate) fn of_space(&mut self, free_bytes: Option<u64>, disk: &str) {
        if let Some(free) = free_bytes.filter(|&free| free < LITTLE_SPACE) {
            let detail = format!("only {} MB are free on {disk}", free >> 20);
            self.problem(Level::Warning, "file system", detail, "make room: jobs write their logs there");
        }
    }

    pub(crate) fn of_files(&mut self, outcome: Result<(), impl ToString>) {
        match outcome {
            Ok(()) => self.ok("file system", "links and flock work"),
            Err(why) => self.problem(
                Level::Fault,
                "file system",
                why.to_string(),
                "the pool needs a disk that you can write to, with hard links and flock, such as NFS",
            ),
        }
    }

    pub(crate) fn of_clock(&mut self, whose: &str, theirs: Timestamp, mine: Timestamp) {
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

    /// Each line is shown once, though several hosts may be one machine.
    pub(crate) fn of_error_log(&mut self, errors: Option<RecentErrors>) {
        let Some(RecentErrors { path, lines }) = errors else { return };
        for line in lines {
            if self.all.iter().all(|known| known.detail != line) {
                self.problem(
                    Level::Warning,
                    "error log",
                    line,
                    format!("none, if it has passed; {path} has the whole log"),
                );
            }
        }
    }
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
