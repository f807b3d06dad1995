//! Evidence that the kernel killed a job for want of memory.
//!
//! The count in `/proc/vmstat` is the whole host's, so only the job's own cgroup is asked. Jobs that
//! came over one ssh connection share theirs, so only a kill in the job's last moments counts.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const LATELY: Duration = Duration::from_secs(2);

pub struct OomKills {
    file: Option<PathBuf>,
    count: Option<u64>,
    rose_at: Option<Instant>,
}

impl OomKills {
    pub fn watch() -> OomKills {
        let file = fs::read_to_string("/proc/self/cgroup").ok().and_then(|groups| counter_file(&groups));
        let mut kills = OomKills { file, count: None, rose_at: None };
        kills.sample();
        kills
    }

    pub fn sample(&mut self) {
        let text = self.file.as_ref().and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
        let count = text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
        if self.count.is_some() && count > self.count {
            self.rose_at = Some(Instant::now());
        }
        self.count = count;
    }

    pub fn rose_lately(&mut self) -> bool {
        self.sample();
        self.rose_at.is_some_and(|time| time.elapsed() < LATELY)
    }
}

/// The file that counts a cgroup's OOM kills: in cgroup v1 if that has the memory controller, else in v2.
fn counter_file(groups: &str) -> Option<PathBuf> {
    let group = |controller| groups.lines().find_map(|line| line.split_once(':')?.1.strip_prefix(controller));
    match (group("memory:"), group(":")) {
        (Some("/"), _) | (None, None) => None,
        (Some(path), _) => Some(format!("/sys/fs/cgroup/memory{path}/memory.oom_control").into()),
        (None, Some(path)) => Some(format!("/sys/fs/cgroup{path}/memory.events").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counter_is_the_jobs_own_cgroups_and_never_the_whole_hosts() {
        assert_eq!(
            counter_file("0::/user.slice/s.scope\n"),
            Some("/sys/fs/cgroup/user.slice/s.scope/memory.events".into())
        );
        assert_eq!(
            counter_file("4:memory:/a\n0::/b\n"),
            Some("/sys/fs/cgroup/memory/a/memory.oom_control".into())
        );
        assert_eq!(counter_file("4:memory:/\n0::/b\n"), None);
    }
}
