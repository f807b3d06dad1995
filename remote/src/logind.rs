//! What systemd's logind does to a user's processes at logout.

use std::path::Path;
use std::process::{Command, Stdio};

use gpudibs_pool::account;

use crate::protocol::LogoutPolicy;

/// Asks the running logind, since its defaults differ between distributions.
pub fn policy() -> Option<LogoutPolicy> {
    let output = Command::new("busctl")
        .args([
            "--timeout=3",
            "get-property",
            "org.freedesktop.login1",
            "/org/freedesktop/login1",
            "org.freedesktop.login1.Manager",
        ])
        .args(["KillUserProcesses", "RemoveIPC"])
        .stdin(Stdio::null())
        .output()
        .ok()?;
    parse(&String::from_utf8_lossy(&output.stdout), lingers())
}

/// `command` in a user scope, where only that outlives a logout. Without linger a scope dies even
/// where a plain process would live.
pub fn in_scope(command: &Command) -> Option<Command> {
    if !lingers() || !policy()?.kills_processes {
        return None;
    }
    let mut scoped = Command::new("systemd-run");
    scoped.args(["--user", "--scope", "--quiet", "--"]).arg(command.get_program()).args(command.get_args());
    Some(scoped)
}

fn lingers() -> bool {
    Path::new("/var/lib/systemd/linger").join(account::my_name()).exists()
}

/// One line for each property. An old logind lacks the second.
fn parse(answer: &str, lingers: bool) -> Option<LogoutPolicy> {
    let mut values = answer.lines().map(|line| line.trim() == "b true");
    Some(LogoutPolicy {
        kills_processes: values.next()?,
        removes_ipc: values.next().unwrap_or(false),
        lingers,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_settings_are_read_and_no_answer_means_no_logind() {
        let policy = parse("b false\nb true\n", false).unwrap();
        assert_eq!((policy.kills_processes, policy.removes_ipc), (false, true));
        assert!(parse("", false).is_none());
    }
}
