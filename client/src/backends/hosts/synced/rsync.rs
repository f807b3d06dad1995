//! The system's rsync, over the connection that is open anyway.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use gpudibs_pool::{Host, text};
use gpudibs_protocol::shell_lines::HELLO;

use super::host::SyncedHost;
use crate::backends::hosts::ssh::HostError;

/// The host name given to rsync. rsync puts it before the remote command, where it reads as the shell's `exec`.
/// The real host is already in our ssh command.
const NO_HOST: &str = "exec:";
/// rsync's exit codes for a connection that broke or timed out.
const BROKEN: [i32; 6] = [10, 12, 20, 30, 35, 255];

pub struct Rsync {
    command: Command,
    progress_terminal: Option<OwnedFd>,
}

pub enum Fault {
    NotInstalled,
    Broken(String),
    /// Trying again would not help.
    Lasting(String),
}

impl SyncedHost {
    pub(super) fn rsync(&self) -> Rsync {
        // What a start-up file prints would garble rsync's stream, so all before a hello is dropped.
        let hello = String::from_utf8_lossy(HELLO);
        let skip = format!(r#""$@" | {{ while read -r l && [ "$l" != {hello} ]; do :; done; exec cat; }}"#);
        let ssh = self.connections.command(&self.host, &format!("echo; echo {hello};"));
        let words = ["sh", "-c", &skip, "sh"]
            .map(OsStr::new)
            .into_iter()
            .chain([ssh.get_program()])
            .chain(ssh.get_args());
        let quoted = |word: &OsStr| format!("'{}'", word.to_string_lossy().replace('\'', "''"));
        let mut rsync = Command::new("rsync");
        rsync.arg("-e").arg(Vec::from_iter(words.map(quoted)).join(" ")).env_remove("RSYNC_OLD_ARGS");
        rsync.args([
            "--blocking-io",
            "--protect-args",
            "--timeout=300",
            "--times",
            "--perms",
            "--from0",
            "--files-from=-",
        ]);
        Rsync { command: rsync, progress_terminal: self.context.observer.progress_terminal() }
    }
}

impl Rsync {
    pub fn missing_on(host: &Host) -> HostError {
        HostError::Unfit {
            why: "rsync is not installed there".into(),
            fix: format!("install rsync on {}", host.name),
        }
    }

    /// Sends code. Files are compared by content, since an edit may keep a file's size and its time to the second.
    pub fn send(
        mut self,
        from: &Path,
        names: &[&Path],
        to: &Path,
        basis: Option<&Path>,
    ) -> Result<(), Fault> {
        self.command.args(["--links", "--checksum", "--compress", "--ignore-missing-args", "--chmod=Du+rwx"]);
        self.command.args(basis.map(|basis| joined("--copy-dest=", basis)));
        self.command.arg(joined("", from)).arg(joined(NO_HOST, to));
        self.run(names, true)
    }

    /// Sends inherited results. A link is sent as the file that it leads to.
    pub fn send_files(mut self, from: &Path, names: &[&Path], to: &Path) -> Result<(), Fault> {
        self.command
            .args(["--copy-links", "--ignore-times", "--ignore-missing-args", "--chmod=Du+rwx"])
            .arg(joined("", from))
            .arg(joined(NO_HOST, to));
        self.run(names, true)
    }

    /// Only plain files arrive, each whole or not at all. The part that a break leaves is used the next time.
    /// Sizes and times prove nothing, since rsync compares whole seconds.
    pub fn fetch(
        mut self,
        from: &Path,
        names: &[&Path],
        to: &Path,
        basis: &Path,
        shows: bool,
    ) -> Result<(), Fault> {
        self.command.args([
            "--copy-links",
            "--ignore-times",
            "--partial-dir=.partial",
            "--chmod=Du+rwx,Fu+rw,go-w,a-st",
        ]);
        self.command.arg(joined("--copy-dest=", basis)).arg(joined(NO_HOST, from)).arg(joined("", to));
        self.run(names, shows)
    }

    fn run(mut self, names: &[&Path], shows_progress: bool) -> Result<(), Fault> {
        match self.progress_terminal {
            Some(terminal) if shows_progress => self.command.arg("--info=progress2").stdout(terminal),
            _ => self.command.stdout(Stdio::null()),
        };
        let mut child =
            self.command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(|error| match error
                .kind()
            {
                io::ErrorKind::NotFound => Fault::NotInstalled,
                _ => Fault::Lasting(format!("cannot run rsync: {error}")),
            })?;
        // A name that begins with # or ; would be taken for a comment.
        let list = Vec::from_iter(
            names.iter().flat_map(|name| [b"./", name.as_os_str().as_bytes(), b"\0"].concat()),
        );
        child.stdin.take().map(|mut stdin| std::thread::spawn(move || stdin.write_all(&list)));
        let output = child.wait_with_output().map_err(|error| Fault::Lasting(error.to_string()))?;
        if output.status.success() { Ok(()) } else { Err(Fault::of(output.status.code(), &output.stderr)) }
    }
}

/// An rsync argument: the prefix, the folder, and a trailing slash.
fn joined(prefix: &str, folder: &Path) -> OsString {
    OsString::from_iter([OsStr::new(prefix), folder.as_os_str(), OsStr::new("/")])
}

impl Fault {
    fn of(code: Option<i32>, errors: &[u8]) -> Fault {
        let all = String::from_utf8_lossy(errors);
        // A full disk also breaks the stream, and rsync may report the broken stream first.
        let is_full = |line: &&str| line.contains("No space left") || line.contains("quota exceeded");
        let line = all.lines().find(is_full).or_else(|| all.lines().find(|line| line.starts_with("rsync")));
        let why = text::clipped(line.unwrap_or("rsync was killed").trim(), 400);
        match code {
            Some(code) if !BROKEN.contains(&code) || line.as_ref().is_some_and(is_full) => {
                Fault::Lasting(why)
            }
            _ => Fault::Broken(why),
        }
    }

    pub fn error(self, action: &str) -> HostError {
        match self {
            Fault::NotInstalled => HostError::Unfit {
                why: "rsync is not installed on this machine".into(),
                fix: "install rsync here".into(),
            },
            Fault::Broken(why) => HostError::Dropped(why),
            Fault::Lasting(why) => HostError::Fault(format!("cannot {action}: {why}")),
        }
    }
}
