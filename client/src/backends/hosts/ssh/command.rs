//! The command line that reaches a host's helper.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use gpudibs_pool::{Dir, Host, HostKeys, Pool, SshSettings, Transport, digest, scratch};
use gpudibs_process::programs::{HELPER, PROCESSORS};
use gpudibs_process::roles;
use gpudibs_protocol::shell_lines;

use super::HostError;
use super::user_config::UserConfig;
use crate::helper::Helpers;

/// ssh adds a suffix to the path while it sets a socket up, and the kernel allows 107 bytes.
const LONGEST_SOCKET_PATH: usize = 90;

/// What a user's ssh config may say that would break a call, overridden. An old ssh does not know
/// all of these options.
const OVERRIDES: [&str; 14] = [
    "IgnoreUnknown=*",
    "BatchMode=yes",
    "LogLevel=ERROR",
    "RemoteCommand=none",
    "RequestTTY=no",
    "StdinNull=no",
    "SessionType=default",
    "ForkAfterAuthentication=no",
    "ClearAllForwardings=yes",
    "ForwardAgent=no",
    "ForwardX11=no",
    "PermitLocalCommand=no",
    // A frozen connection passes `ssh -O check`. These make it give up by itself.
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
];

pub struct SshCommands {
    pub settings: SshSettings,
    pub helpers: Helpers,
    sockets: Option<Dir>,
    /// By destination.
    user_configs: Mutex<HashMap<String, UserConfig>>,
}

impl SshCommands {
    pub fn new(pool: &Pool, helpers: &Helpers) -> SshCommands {
        let settings = &pool.settings.ssh;
        SshCommands {
            settings: settings.clone(),
            helpers: helpers.clone(),
            sockets: scratch::open().filter(|_| !settings.keep_warm.is_zero()),
            user_configs: Mutex::default(),
        }
    }

    pub fn socket(&self, host: &Host) -> Option<PathBuf> {
        let key = format!("{:?} {:?} {}", self.settings.command, self.settings.host_keys, host.destination);
        let path = self.sockets.as_ref()?.join(&format!("ssh-{}", digest(key.as_bytes())));
        // ssh would expand a % or a $ in it.
        let text = path.to_str()?;
        (host.transport == Transport::Ssh && text.len() <= LONGEST_SOCKET_PATH && !text.contains(['%', '$']))
            .then_some(path)
    }

    pub fn is_warm(&self, host: &Host) -> bool {
        host.transport == Transport::Local || self.socket(host).is_some_and(|socket| socket.exists())
    }

    /// Through `socket`, which it opens if need be, or else over a connection of its own.
    pub fn command(&self, host: &Host, socket: Option<&Path>) -> Command {
        if host.transport == Transport::Ssh {
            return self.shell(
                host,
                socket,
                if host.shared { shell_lines::BOOTSTRAP } else { shell_lines::BOOTSTRAP_UNSHARED },
            );
        }
        let mut helper = Command::new(&self.helpers.own);
        helper.arg(roles::SERVE);
        helper
    }

    /// The helper for the processor type that a host has named in its hello.
    pub fn helper_for(&self, processor: &str) -> Result<PathBuf, HostError> {
        self.helpers.for_processor(processor).ok_or_else(|| {
            let by_hand = format!(
                "build this release there, and put its {HELPER} beside gpudibs here as {HELPER}-{processor}"
            );
            HostError::Unfit {
                why: format!("its processor is {processor}, and this gpudibs has no helper for that"),
                fix: match PROCESSORS.contains(&processor) {
                    true => format!(
                        "install gpudibs from its wheel or tarball, which carry that helper; or {by_hand}"
                    ),
                    false => format!("submit from a machine with a build of gpudibs for {processor}"),
                },
            }
        })
    }

    /// What that line reads once it has said hello.
    pub fn greeting(host: &Host, helper: &Path) -> Vec<u8> {
        if host.shared {
            return [helper.as_os_str().as_bytes(), b"\n"].concat();
        }
        let root =
            host.remote_root.strip_prefix('~').map_or(host.remote_root.clone(), |rest| format!(".{rest}"));
        format!("{root}\n{}\n", helper.file_name().unwrap_or_default().display()).into()
    }

    /// Has the host's login shell run one of the protocol's lines.
    pub fn shell(&self, host: &Host, socket: Option<&Path>, line: &str) -> Command {
        let Some(mut ssh) = self.ssh(host, socket) else {
            let mut shell = Command::new("sh");
            shell.args(["-c", line]);
            return shell;
        };
        ssh.args(["--", &host.destination, line]);
        ssh
    }

    /// Joins its own input and output to a TCP address as the host sees it. `None` for a host that needs no ssh.
    pub fn connection_to(&self, host: &Host, address: &str) -> Option<Command> {
        let mut ssh = self.ssh(host, self.socket(host).as_deref())?;
        ssh.args(["-W", address, "--", &host.destination]);
        Some(ssh)
    }

    /// The program with all its options. `None` for a host that needs no ssh.
    fn ssh(&self, host: &Host, socket: Option<&Path>) -> Option<Command> {
        let (program, first_arguments) =
            self.settings.command.split_first().filter(|_| host.transport == Transport::Ssh)?;
        // An open connection of our own needs neither a login nor a look at the host's key.
        let theirs = (!socket.is_some_and(Path::exists)).then(|| {
            let mut known = self.user_configs.lock().unwrap_or_else(PoisonError::into_inner);
            known
                .entry(host.destination.clone())
                .or_insert_with(|| UserConfig::of(&self.settings.command, &host.destination))
                .clone()
        });
        let host_keys = match self.settings.host_keys {
            HostKeys::Strict => Some("yes"),
            HostKeys::AcceptNew => theirs.as_ref().filter(|theirs| !theirs.is_strict).map(|_| "accept-new"),
        };
        let master = theirs.and_then(|theirs| theirs.master);
        let seconds = |duration: std::time::Duration| duration.as_secs_f64().ceil();
        let mut options: Vec<String> = OVERRIDES.map(String::from).into();
        options.extend(host_keys.map(|rule| format!("StrictHostKeyChecking={rule}")));
        options.push(format!("ConnectTimeout={}", seconds(self.settings.connect_timeout).min(3600.0)));
        if master.is_some() {
            options.push("ControlMaster=no".into());
        } else if socket.is_some() {
            options.extend([
                "ControlMaster=auto".into(),
                format!("ControlPersist={}", seconds(self.settings.keep_warm)),
            ]);
        }
        let mut ssh = Command::new(program);
        ssh.args(first_arguments).args(options.iter().flat_map(|option| ["-o", option]));
        // The ssh for a jump host gets none of these options, and would ask about its key.
        ssh.env("SSH_ASKPASS_REQUIRE", "force").env("SSH_ASKPASS", "false");
        ssh.arg("-S").arg(master.as_deref().or(socket).unwrap_or(Path::new("none")));
        Some(ssh)
    }
}
