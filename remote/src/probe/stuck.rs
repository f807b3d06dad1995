//! Marker files for this user's slow probes, so that each submit does not add another stuck probe to a hung driver.

use std::time::{Duration, Instant};

use gpudibs_locks::{Machine, ProcessId};
use gpudibs_pool::{Dir, digest, scratch};

/// A healthy card takes up to 3 s to wake. Probes younger than this run side by side.
const SUSPECT: Duration = Duration::from_secs(4);
pub const UNMARKED: Duration = Duration::from_millis(20);

pub struct Marks {
    dir: Dir,
    prefix: String,
}

impl Marks {
    /// `probe` tells different probe commands apart.
    pub fn open(probe: &str) -> Option<Marks> {
        let this = Machine::this();
        let key = digest(format!("{} {} {probe}", this.boot_id, this.pid_namespace).as_bytes());
        Some(Marks { dir: scratch::open()?, prefix: format!("probe-{key}-") })
    }

    /// Waits while an earlier probe looks stuck. False if it is, or if `pause` says to give up.
    pub fn wait_for_earlier(&self, timeout: Duration, mut pause: impl FnMut() -> bool) -> bool {
        let began = Instant::now();
        while let Some(age) = self.oldest().filter(|&age| age >= SUSPECT.min(timeout)) {
            if age >= timeout || began.elapsed() >= timeout || pause() {
                return false;
            }
        }
        true
    }

    pub fn add(&self, pid: u32) -> Option<String> {
        let name = format!("{}{pid}-{}", self.prefix, ProcessId::of(pid as i32).start_time?);
        self.dir.touch(&name).ok().map(|()| name)
    }

    pub fn remove(&self, name: &str) {
        // A mark that stays is ignored once its process has gone, and `oldest` then tries to remove it again.
        let _ = self.dir.remove(name);
    }

    /// The age of the oldest probe that still lives.
    fn oldest(&self) -> Option<Duration> {
        let age = |name: String| {
            let (pid, start_time) = name.strip_prefix(&self.prefix)?.split_once('-')?;
            if (ProcessId { pid: pid.parse().ok()?, start_time: start_time.parse().ok() }).is_gone() {
                self.remove(&name);
                return None;
            }
            Some(self.dir.stat(&name).ok()??.modified.age())
        };
        self.dir.names().ok()?.into_iter().filter_map(age).max()
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use gpudibs_pool::Timestamp;

    use super::*;

    #[test]
    fn no_second_probe_starts_while_one_is_stuck_and_nothing_is_remembered_after() {
        let temporary = tempfile::tempdir().unwrap();
        let marks = Marks { dir: Dir::open(temporary.path()).unwrap(), prefix: "probe-".into() };
        let mut stuck = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let mark = marks.add(stuck.id()).unwrap();
        let may_start = || marks.wait_for_earlier(Duration::from_secs(30), || true);
        assert!(may_start());
        marks.dir.set_time(&mark, Timestamp::from_micros(1)).unwrap();
        assert!(!may_start());
        stuck.wait().unwrap();
        assert!(may_start());
        assert!(marks.dir.names().unwrap().is_empty());
    }
}
