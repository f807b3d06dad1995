//! What the launcher sends to a job's terminal, for `gpudibs shell`. The screen's bytes come back unframed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How often the launcher shows that it is there. A frozen connection would otherwise hold a card for hours.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Input {
    /// The terminal's size. It is the first message, and is repeated as the heartbeat.
    Size {
        columns: u16,
        rows: u16,
    },
    Keys(Vec<u8>),
}
