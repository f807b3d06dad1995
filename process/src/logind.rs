//! What systemd does to a user's processes at logout, and how a job outlives that.
//!
//! With `KillUserProcesses=yes`, logind kills all that a session has started when that session ends. A scope of the
//! user's own service manager is no part of a session, but that manager stops at the last logout unless the user lingers.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use gpudibs_pool::{Pool, Transport, account};
use serde::{Deserialize, Serialize};

/// By default, systemd stops a whole scope when the kernel kills one of its processes for memory. An old systemd
/// does not, and refuses the property.
const SCOPE_OPTIONS: [&[&str]; 2] = [&["--property=OOMPolicy=continue"], &[]];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum LogoutRisk {
    #[error("systemd ends your processes when you log out, since you do not linger")]
    NoLinger,
    #[error("systemd ends your processes when you log out, and `systemd-run --user --scope` fails")]
    NoScope,
    #[error("systemd deletes a data loader's shared memory when you log out (RemoveIPC=yes)")]
    RemovesIpc,
}

impl LogoutRisk {
    pub fn fix(self) -> &'static str {
        match self {
            Self::NoLinger | Self::RemovesIpc => "run `loginctl enable-linger` on that machine",
            Self::NoScope => "have an administrator install dbus-user-session on that machine",
        }
    }
}

/// Why a process that this one detaches would not outlive a logout, even by [`in_scope`].
pub fn risk_to_processes() -> Option<LogoutRisk> {
    match (Place::of_myself(), lingers()) {
        (Place::Outside, _) | (Place::UserManager, true) => None,
        (Place::UserManager, false) => Some(LogoutRisk::NoLinger),
        (Place::Session, _) if !kills_my_processes() => None,
        (Place::Session, false) => Some(LogoutRisk::NoLinger),
        (Place::Session, true) => scope_options().is_none().then_some(LogoutRisk::NoScope),
    }
}

pub fn any_risk() -> Option<LogoutRisk> {
    let removes_ipc = || !lingers() && properties(&["RemoveIPC"]).trim() == "b true";
    risk_to_processes().or_else(|| removes_ipc().then_some(LogoutRisk::RemovesIpc))
}

/// The risk that makes a host unusable: over ssh, a job or a runner would end with gpudibs's own connection.
pub fn risk_on_host(pool: &Pool, host: &str) -> Option<LogoutRisk> {
    let is_over_ssh = pool.remote_root().is_some() || pool.settings.host(host).transport == Transport::Ssh;
    is_over_ssh.then(risk_to_processes).flatten()
}

/// Whether a process that this one detaches needs a systemd scope to outlive a logout.
pub(crate) fn needs_scope() -> bool {
    lingers() && Place::of_myself() != Place::Outside && kills_my_processes()
}

/// Wraps `command` in a systemd scope of its own, if it needs one to outlive a logout and can have one.
pub fn in_scope(command: Command) -> Command {
    match needs_scope().then(scope_options).flatten() {
        Some(options) => {
            let mut scoped = systemd_run(options);
            scoped.arg(command.get_program()).args(command.get_args());
            scoped
        }
        None => command,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Session,
    /// As in a desktop's terminal, or in a scope from [`in_scope`].
    UserManager,
    /// On a machine without systemd, or under an sshd that opens no logind session.
    Outside,
}

impl Place {
    fn of_myself() -> Place {
        Place::in_cgroups(&std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default())
    }

    fn in_cgroups(groups: &str) -> Place {
        let mut units = groups.split(['/', '\n']);
        let place = units.find_map(|unit| match unit {
            _ if unit.starts_with("session-") && unit.ends_with(".scope") => Some(Place::Session),
            _ if unit.starts_with("user@") && unit.ends_with(".service") => Some(Place::UserManager),
            _ => None,
        });
        place.unwrap_or(Place::Outside)
    }
}

pub(crate) fn lingers() -> bool {
    Path::new("/var/lib/systemd/linger").join(account::my_name()).exists()
}

/// The first options with which a scope can be had.
fn scope_options() -> Option<&'static [&'static str]> {
    static OPTIONS: OnceLock<Option<&[&str]>> = OnceLock::new();
    let works =
        |options: &&[&str]| systemd_run(options).arg("true").output().is_ok_and(|ran| ran.status.success());
    *OPTIONS.get_or_init(|| SCOPE_OPTIONS.into_iter().find(works))
}

fn systemd_run(options: &[&str]) -> Command {
    let mut command = Command::new("systemd-run");
    command.args(["--user", "--scope", "--quiet", "--collect"]).args(options).arg("--");
    command
}

fn kills_my_processes() -> bool {
    static KILLS: OnceLock<bool> = OnceLock::new();
    *KILLS.get_or_init(|| {
        kills_processes_of(
            &account::my_name(),
            &properties(&["KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers"]),
        )
    })
}

/// `answer` has a line for each property, such as `b true` or `as 2 "ana" "bo"`.
fn kills_processes_of(user: &str, answer: &str) -> bool {
    let [kills, only, excluded] = answer.lines().collect::<Vec<_>>()[..] else { return false };
    let names_user = |list: &str| list.contains(&format!("\"{user}\""));
    let is_excluded = names_user(excluded) || (excluded == "as 0" && user == "root");
    !is_excluded && if only == "as 0" { kills == "b true" } else { names_user(only) }
}

/// Asks the running logind, since its defaults differ between distributions. Empty if there is none.
fn properties(names: &[&str]) -> String {
    let mut busctl = Command::new("busctl");
    busctl.args(["--timeout=3", "get-property", "org.freedesktop.login1", "/org/freedesktop/login1"]);
    let output = busctl.arg("org.freedesktop.login1.Manager").args(names).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_of_users_win_over_the_general_setting() {
        for (user, answer, kills) in [
            ("ana", "b true\nas 0\nas 0\n", true),
            ("root", "b true\nas 0\nas 0\n", false),
            ("ana", "b true\nas 0\nas 2 \"bo\" \"ana\"\n", false),
            ("ana", "b true\nas 1 \"anabel\"\nas 0\n", false),
            ("ana", "b false\nas 1 \"ana\"\nas 0\n", true),
            ("ana", "", false),
        ] {
            assert_eq!(kills_processes_of(user, answer), kills, "{user}: {answer}");
        }
    }

    #[test]
    fn the_cgroup_tells_a_session_from_the_users_manager_and_from_a_service() {
        let groups = [
            "0::/user.slice/user-7.slice/session-3.scope\n",
            "4:memory:/user.slice\n1:name=systemd:/user.slice/user-7.slice/user@7.service/app.slice/run-r1.scope\n",
            "0::/system.slice/ssh.service\n",
        ];
        assert_eq!(groups.map(Place::in_cgroups), [Place::Session, Place::UserManager, Place::Outside]);
    }
}
