//! A cgroup that limits a job's memory. Without root, only the user's own systemd manager can make one.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use gpudibs_pool::account;
use nix::unistd::Pid;

use crate::logind;

/// How long systemd gets to move the processes, which it does after it has answered.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct MemoryCgroup {
    folder: PathBuf,
}

impl MemoryCgroup {
    /// Moves two processes into a new scope with this limit. `None` if the user may have none: without linger the scope
    /// would end at their logout, and an old systemd does not hand users the memory controller.
    pub fn create(name: &str, pids: [Pid; 2], limit_mb: u64) -> Option<MemoryCgroup> {
        if !logind::lingers() {
            return None;
        }
        let (unit, [first, second], bytes) = (format!("gpudibs-{name}.scope"), pids, limit_mb << 20);
        let call = format!(
            "--user --timeout=3 call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
             StartTransientUnit ssa(sv)a(sa(sv)) {unit} fail 5 PIDs au 2 {first} {second} MemoryMax t {bytes} \
             MemorySwapMax t 0 OOMPolicy s continue CollectMode s inactive-or-failed 0"
        );
        let mut busctl = Command::new("busctl");
        busctl.args(call.split(' ')).env("XDG_RUNTIME_DIR", format!("/run/user/{}", account::my_uid()));
        busctl.stdin(Stdio::null()).output().ok().filter(|ran| ran.status.success())?;

        let began = Instant::now();
        let folder = loop {
            let groups = fs::read_to_string(format!("/proc/{first}/cgroup")).ok()?;
            match groups
                .lines()
                .find_map(|line| line.strip_prefix("0::"))
                .filter(|path| path.ends_with(&unit))
            {
                Some(path) => break PathBuf::from(format!("/sys/fs/cgroup{path}")),
                None if began.elapsed() > PATIENCE => return None,
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        };
        folder.join("memory.max").exists().then_some(MemoryCgroup { folder })
    }

    /// Whether the kernel has killed one of its processes at this limit, and not for the whole machine's want.
    pub fn has_killed(&self) -> bool {
        let events = fs::read_to_string(self.folder.join("memory.events")).unwrap_or_default();
        let has_happened =
            |event| events.lines().any(|line| line.strip_prefix(event).is_some_and(|count| count != "0"));
        has_happened("oom ") && has_happened("oom_kill ")
    }
}
