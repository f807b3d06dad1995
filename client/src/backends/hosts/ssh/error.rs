//! Why a host gave no useful answer, and what to do about it.

use std::path::Path;
use std::time::Duration;

use gpudibs_pool::{Host, LastFailure, duration, text};
use gpudibs_protocol::HostFault;
use gpudibs_protocol::shell_lines::{HELPER_MISSING, HELPER_NOT_MINE};

use crate::failure::Failure;

/// ssh's own exit code, which says nothing about what happened on the host.
const SSH_FAILED: i32 = 255;

#[derive(Clone, Debug, thiserror::Error)]
pub enum HostError {
    #[error("{0}")]
    NoProgram(String),
    #[error("unreachable: {0}")]
    Unreachable(String),
    #[error("unreachable: timed out after {}", duration::format(*.0))]
    NoHello(Duration),
    #[error("login refused: {0}")]
    LoginRefused(String),
    #[error("unreachable: its host key is unknown or has changed")]
    HostKey,
    #[error("unreachable: the login works, but the shell's start-up hangs")]
    ShellHangs,
    #[error("unreachable: the login ended at once: {0}")]
    ShellEnds(String),
    #[error("does not see the pool: {0} is missing there")]
    NoPool(String),
    #[error("the helper there is not yours: the login is another user's, or has another uid")]
    OtherUser,
    /// What was asked may well have been done.
    #[error("unreachable: the connection dropped: {0}")]
    Dropped(String),
    #[error("hung: logged in, but no answer in {}", duration::format(*.0))]
    NoAnswer(Duration),
    #[error("its answer makes no sense")]
    Nonsense,
    /// What a host lacks to run the helper, or to be sent code.
    #[error("{why}")]
    Unfit { why: String, fix: String },
    /// The helper has answered that it cannot do what was asked.
    #[error(transparent)]
    Helper(#[from] HostFault),
    #[error("{0}")]
    Fault(String),
}

impl From<gpudibs_pool::Error> for HostError {
    fn from(error: gpudibs_pool::Error) -> HostError {
        HostError::Fault(error.to_string())
    }
}

impl From<&Failure> for HostError {
    fn from(failure: &Failure) -> HostError {
        HostError::Fault(failure.lines().iter().map(|line| line.trim()).collect::<Vec<_>>().join("; "))
    }
}

impl HostError {
    pub fn of_exit(greeted: bool, code: Option<i32>, errors: &[u8], helper: &Path) -> HostError {
        let all = String::from_utf8_lossy(errors);
        let line = text::last_line(errors)
            .unwrap_or_else(|| code.map_or("killed".into(), |code| format!("exit code {code}")));
        // From "ssh: connect to host gpu01 port 22: Connection refused".
        let cause =
            line.strip_prefix("ssh: ").and_then(|rest| rest.rsplit(": ").next()).map(str::to_lowercase);
        match (greeted, code) {
            (true, Some(HELPER_MISSING)) => {
                HostError::NoPool(helper.ancestors().nth(4).unwrap_or(helper).display().to_string())
            }
            (true, Some(HELPER_NOT_MINE)) => HostError::OtherUser,
            (true, Some(SSH_FAILED) | None) => HostError::Dropped(line),
            (true, Some(code)) if code > 128 => HostError::Dropped(line),
            (true, Some(_)) => HostError::of_helper(&all, line),
            (false, Some(SSH_FAILED) | None) if all.contains("Host key verification failed") => {
                HostError::HostKey
            }
            (false, Some(SSH_FAILED) | None)
                if all.contains("Permission denied (") || all.contains("Too many authentication") =>
            {
                HostError::LoginRefused(line)
            }
            (false, Some(SSH_FAILED) | None) if errors.is_empty() || all.contains("mux_client") => {
                HostError::Dropped(line)
            }
            (false, Some(SSH_FAILED) | None) => HostError::Unreachable(cause.unwrap_or(line)),
            (false, Some(_)) => HostError::ShellEnds(line),
        }
    }

    /// From all that a host said as it failed to run the helper, and the last line of it.
    pub fn of_helper(said: &str, line: String) -> HostError {
        const PORTABLE: &str = "install gpudibs from its wheel or tarball, which need only glibc 2.17";
        let lacking = said.split("version `GLIBC_").skip(1).filter_map(|rest| rest.split('\'').next()).last();
        let (why, fix) = if let Some(version) = lacking {
            (format!("it needs glibc {version}, and the host's is older"), PORTABLE)
        } else if said.contains("Exec format error") || said.contains("Syntax error") {
            ("it is built for another processor than the host's".into(), PORTABLE)
        } else if said.contains("Permission denied") {
            (
                format!("programs may not run from that disk ({line})"),
                "have it mounted without noexec, or move to another",
            )
        } else if said.contains("not found") || said.contains("error while loading shared") {
            (
                format!("the host lacks its C library ({line})"),
                "the host needs glibc; on Alpine or NixOS it has none in the usual place",
            )
        } else {
            (line, "run the helper there by hand, with --version, to see more")
        };
        HostError::Unfit { why: format!("cannot run the helper: {why}"), fix: fix.into() }
    }

    /// A busy sshd drops connections before any login is tried, so trying again is harmless. From OpenSSH 9.5, ssh
    /// says nothing of that at the level of logging that it is given.
    pub fn is_sshd_busy(code: Option<i32>, errors: &[u8]) -> bool {
        let said = String::from_utf8_lossy(errors);
        (said.contains("_exchange_identification: ") && !said.contains("Host key verification failed"))
            || (said.is_empty() && code == Some(SSH_FAILED))
    }

    /// Whether a request may have been carried out all the same.
    pub fn is_unclear(&self) -> bool {
        matches!(self, HostError::Dropped(_) | HostError::NoAnswer(_))
    }

    /// Whether the host was reached, and could not do what was asked.
    pub fn is_fault(&self) -> bool {
        matches!(self, HostError::Helper(_) | HostError::Fault(_))
    }

    /// What to remember, so that the next submit does not wait for this host.
    pub fn last_failure(&self) -> LastFailure {
        match self {
            HostError::LoginRefused(_) => LastFailure::LoginRefused,
            _ => LastFailure::Silent,
        }
    }

    pub fn fix(&self, host: &Host) -> String {
        let name = &host.destination;
        match self {
            HostError::NoProgram(_) => "install an ssh client, or correct ssh.command in pool.toml; a pool on a noexec disk must be moved".into(),
            HostError::Unreachable(_) | HostError::NoHello(_) | HostError::Dropped(_) => format!("`ssh {name} true` must work without a prompt; raise ssh.connect_timeout if it is slow"),
            HostError::LoginRefused(_) => format!("load your key with `ssh-add`, or install it with `ssh-copy-id {name}`"),
            HostError::HostKey => format!("run `ssh {name} true` to see the key, which may be a jump host's, and accept it if it is right"),
            HostError::ShellHangs | HostError::ShellEnds(_) => "make your shell's start-up file, such as ~/.bashrc, return early when it is not interactive".into(),
            HostError::NoPool(_) => format!("mount the shared disk on {name} at the same path as here, or link that path to it; if it has no such disk, set shared = false for it in pool.toml"),
            HostError::OtherUser if !host.shared => format!("on {name}, have root remove the folder with your name in {}", host.remote_root),
            HostError::OtherUser => format!("log in to {name} as the same user, with the same uid"),
            HostError::NoAnswer(_) => format!("the shared disk may hang on {name}: try `ls` on the pool there"),
            HostError::Unfit { fix, .. } => fix.clone(),
            HostError::Nonsense => "install gpudibs and gpudibs-remote from the same release".into(),
            HostError::Helper(HostFault::Logout(risk)) => risk.fix().into(),
HostError::Helper(HostFault::NoDriver) => format!("install the NVIDIA driver or amdgpu on {name}, or name a pool that has GPUs in GPUDIBS_POOL; jobs with --gpus 0 need none"),
            HostError::Helper(_) | HostError::Fault(_) => format!("run `nvidia-smi`, or the pool's probe.command, on {name}; to leave it out, set enabled = false in pool.toml"),
        }
    }
}
