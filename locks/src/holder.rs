//! Who holds a lock or a claim, and whether they live.
//!
//! Releases of gpudibs judge each other's holders, so these fields never change their meaning.

use std::fs;
use std::sync::OnceLock;

use gpudibs_pool::account;
use nix::errno::Errno;
use nix::sys::signal::{kill, killpg};
use nix::unistd::Pid;
use procfs::process::Stat;
use serde::{Deserialize, Serialize};

use crate::processes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Alive,
    /// This machine cannot tell. Treat the holder as alive.
    InDoubt,
    Dead,
}

/// One boot of one machine, seen from one pid namespace. What cannot be read is empty.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub machine_id: String,
    pub host_name: String,
    pub boot_id: String,
    pub pid_namespace: String,
}

impl Machine {
    pub fn this() -> &'static Machine {
        static THIS: OnceLock<Machine> = OnceLock::new();
        let read = |path| Some(fs::read_to_string(path).ok()?.trim().to_owned());
        THIS.get_or_init(|| Machine {
            machine_id: read("/etc/machine-id")
                .or_else(|| read("/var/lib/dbus/machine-id"))
                .unwrap_or_default(),
            host_name: account::host_name(),
            boot_id: read("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            pid_namespace: fs::read_link("/proc/self/ns/pid").unwrap_or_default().display().to_string(),
        })
    }

    /// Whether pids from there mean the same here.
    pub fn is_here(&self) -> bool {
        let this = Machine::this();
        same(&self.boot_id, &this.boot_id) && same(&self.pid_namespace, &this.pid_namespace)
    }

    /// Cloned machines share a machine id, so the name must agree too.
    pub fn has_rebooted(&self) -> bool {
        same(&self.machine_id, &Machine::this().machine_id) && self.may_have_rebooted()
    }

    /// Whether it has this machine's name and another boot. A diskless host has a new machine id after each boot, but
    /// another machine of the same name looks no different, so this alone proves nothing.
    pub fn may_have_rebooted(&self) -> bool {
        let this = Machine::this();
        same(&self.host_name, &this.host_name)
            && !self.boot_id.is_empty()
            && !this.boot_id.is_empty()
            && self.boot_id != this.boot_id
    }

    /// Whether something that ran on this `Machine` is alive. `is_gone` is asked only if its pids mean the same here.
    pub fn judge(&self, is_gone: impl FnOnce() -> bool) -> Life {
        if self.is_here() {
            if is_gone() { Life::Dead } else { Life::Alive }
        } else if self.has_rebooted() {
            Life::Dead
        } else {
            Life::InDoubt
        }
    }
}

fn same(a: &str, b: &str) -> bool {
    !a.is_empty() && a == b
}

/// A pid, with the start time that tells it from a later process of the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub start_time: Option<u64>,
}

impl ProcessId {
    pub fn of(pid: i32) -> ProcessId {
        ProcessId { pid, start_time: processes::stat(pid).map(|stat| stat.starttime) }
    }

    pub fn myself() -> ProcessId {
        ProcessId::of(Pid::this().as_raw())
    }

    /// Whether a signal has stopped it. Under `hidepid` that is unknown for another user's process.
    pub fn is_stopped(&self) -> bool {
        processes::stat(self.pid).is_some_and(|stat| stat.state == 'T')
    }

    /// Signal 0 succeeds on a zombie, and fails with EPERM on another user's live process.
    pub fn is_gone(&self) -> bool {
        let replaced = |stat: &Stat| self.start_time.is_some_and(|time| time != stat.starttime);
        self.pid > 0
            && (kill(Pid::from_raw(self.pid), None) == Err(Errno::ESRCH)
                || processes::stat(self.pid)
                    .is_some_and(|stat| processes::is_zombie(&stat) || replaced(&stat)))
    }
}

impl From<&Stat> for ProcessId {
    fn from(stat: &Stat) -> Self {
        ProcessId { pid: stat.pid, start_time: Some(stat.starttime) }
    }
}

/// A supervisor and its job. Either keeps the holder alive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    #[serde(flatten)]
    pub machine: Machine,
    /// Leads the session in which the job runs.
    pub supervisor: ProcessId,
    /// Leads the job's process group.
    pub group: ProcessId,
}

impl Holder {
    /// The supervisor's pid, if it is alive on this machine.
    pub fn supervisor_here(&self) -> Option<Pid> {
        let is_here = self.machine.is_here() && self.supervisor.pid > 1 && !self.supervisor.is_gone();
        is_here.then(|| Pid::from_raw(self.supervisor.pid))
    }

    /// Whether this machine proves that the supervisor is gone. Its job may run on.
    pub fn has_lost_supervisor(&self) -> bool {
        self.machine.judge(|| self.supervisor.is_gone()) == Life::Dead
    }

    pub fn life(&self) -> Life {
        // Twice, since a member may fork and exit while the table is being read.
        self.machine.judge(|| self.supervisor.is_gone() && self.group_is_gone() && self.group_is_gone())
    }

    /// Whether the process is known to be the job's. A process's session can be read even under `hidepid`.
    pub fn has_process(&self, pid: u32) -> bool {
        let Some(pid) = i32::try_from(pid).ok().filter(|&pid| pid > 0 && self.machine.is_here()) else {
            return false;
        };
        let session = nix::unistd::getsid(Some(Pid::from_raw(pid))).map(Pid::as_raw);
        session.into_iter().chain(processes::ancestors(pid)).any(|pid| pid == self.supervisor.pid)
    }

    /// The live processes of the job's group. A later group of that number is in another session,
    /// or has another leader.
    pub fn members(&self, table: &[Stat]) -> Vec<ProcessId> {
        let leader = table.iter().find(|stat| stat.pid == self.group.pid);
        if leader.is_some_and(|stat| self.group.start_time.is_some_and(|time| time != stat.starttime)) {
            return Vec::new();
        }
        let is_member = |stat: &&Stat| stat.pgrp == self.group.pid && stat.session == self.supervisor.pid;
        table
            .iter()
            .filter(is_member)
            .filter(|stat| !processes::is_zombie(stat))
            .map(ProcessId::from)
            .collect()
    }

    fn group_is_gone(&self) -> bool {
        if self.group.pid <= 1 {
            return false;
        }
        if killpg(Pid::from_raw(self.group.pid), None) == Err(Errno::ESRCH) {
            return true;
        }
        let table = processes::all();
        table.iter().any(|stat| stat.pgrp == self.group.pid) && self.members(&table).is_empty()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command, Stdio};

    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    use super::*;

    /// Lives until its input closes.
    fn process() -> (Child, ProcessId) {
        let child = Command::new("cat").stdin(Stdio::piped()).process_group(0).spawn().unwrap();
        let id = ProcessId::of(child.id() as i32);
        (child, id)
    }

    fn ended() -> ProcessId {
        let (mut child, id) = process();
        child.wait().unwrap();
        id
    }

    pub fn live() -> Holder {
        Holder { supervisor: ProcessId::myself(), ..dead() }
    }

    pub fn dead() -> Holder {
        Holder { machine: Machine::this().clone(), supervisor: ended(), group: ended() }
    }

    #[test]
    fn a_holder_lives_while_its_supervisor_does() {
        assert_eq!((live().life(), dead().life()), (Life::Alive, Life::Dead));
    }

    #[test]
    fn a_holder_lives_while_its_group_does_and_a_zombie_is_gone() {
        let (mut child, group) = process();
        // The session's number with a start time that is not its leader's: a supervisor that is gone.
        let session = nix::unistd::getsid(None).unwrap().as_raw();
        let holder =
            Holder { supervisor: ProcessId { pid: session, start_time: Some(u64::MAX) }, group, ..dead() };
        assert_eq!(holder.members(&processes::all()), [group]);
        assert!(!holder.group_is_gone());

        drop(child.stdin.take());
        waitid(Id::Pid(Pid::from_raw(group.pid)), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        assert!(group.is_gone() && holder.group_is_gone());
        child.wait().unwrap();
    }

    #[test]
    fn a_reused_pid_is_not_the_holder() {
        let me = ProcessId::myself();
        assert!(ProcessId { start_time: me.start_time.map(|time| time + 1), ..me }.is_gone());
    }

    #[test]
    fn only_the_holders_own_machine_calls_it_dead() {
        let elsewhere = |change: fn(&mut Machine)| {
            let mut holder = dead();
            change(&mut holder.machine);
            holder.life()
        };
        assert_eq!(elsewhere(|m| m.pid_namespace = "pid:[1]".into()), Life::InDoubt);
        assert_eq!(elsewhere(|m| (m.boot_id, m.host_name) = ("b".into(), "clone".into())), Life::InDoubt);
        assert_eq!(elsewhere(|m| (m.boot_id, m.machine_id) = ("b".into(), "other".into())), Life::InDoubt);
        assert_eq!(elsewhere(|m| m.boot_id = String::new()), Life::InDoubt);
        let rebooted = if Machine::this().machine_id.is_empty() { Life::InDoubt } else { Life::Dead };
        assert_eq!(elsewhere(|m| m.boot_id = "earlier".into()), rebooted);
    }
}
