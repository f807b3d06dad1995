//! What the user's own ssh settings say of a host, where gpudibs must not override them.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};

#[derive(Clone, Default)]
pub struct UserConfig {
    /// They have `StrictHostKeyChecking yes`.
    pub is_strict: bool,
    /// The socket of a master connection that they have open, as people do whose logins need a second factor.
    pub master: Option<PathBuf>,
}

impl UserConfig {
    /// `ssh -G` connects to nothing.
    pub fn of(command: &[String], destination: &str) -> UserConfig {
        let Some((program, arguments)) = command.split_first() else { return UserConfig::default() };
        let said = Command::new(program)
            .args(arguments)
            .args(["-G", "--", destination])
            .stdin(Stdio::null())
            .output();
        let text = said.map(|said| String::from_utf8_lossy(&said.stdout).into_owned()).unwrap_or_default();
        let value = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        UserConfig {
            is_strict: matches!(value("stricthostkeychecking"), Some("true" | "yes")),
            master: value("controlpath")
                .filter(|path| UnixStream::connect(path).is_ok())
                .map(|path| path.replace('%', "%%").into()),
        }
    }
}
