//! What passes between the launcher and a command that it is attached to, for `gpudibs shell` and `gpudibs exec`.

use std::time::Duration;

use gpudibs_pool::OsText;
use serde::{Deserialize, Serialize};

/// How often the launcher shows that its terminal is there. A frozen connection would otherwise hold a card for hours.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// The first message of `gpudibs exec`.
#[derive(Serialize, Deserialize)]
pub struct ExecCommand {
    /// Empty for the user's shell.
    pub words: Vec<OsText>,
    /// The value of `TERM`, if the command is to have a terminal.
    pub terminal: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Input {
    /// The terminal's size. It comes before any keys, and is repeated as the heartbeat.
    Size {
        columns: u16,
        rows: u16,
    },
    Bytes(OsText),
    End,
}

#[derive(Serialize, Deserialize)]
pub enum Output {
    /// A terminal's screen comes as this too.
    Stdout(OsText),
    Stderr(OsText),
    Exited(i32),
}
