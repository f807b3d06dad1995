//! What a launcher and a helper say to each other.
//!
//! Each message is one line: a marker, then JSON. Whatever else a login prints is skipped. A
//! launcher only ever talks to the helper of its own release, so nothing here needs a version.

use std::io::{self, BufRead, Read, Write};

use gpudibs_jobs::{AttemptId, Claim, End, Ticket, Workdir};
use gpudibs_locks::{Booking, LockName};
use gpudibs_policy::{Gpu, Hold, HostView, Needs};
use gpudibs_pool::{OsText, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::logind::LogoutRisk;
use crate::unshared::{Errand, Site, Tidings};

const MARKER: &[u8] = b"@gpudibs ";
pub const LONGEST_FRAME: usize = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Envelope {
    /// Its path. On a host without the shared disk, the name of the small pool there.
    pub pool: OsText,
    /// For such a host.
    pub pool_toml: Option<String>,
    /// The name by which the pool knows the host.
    pub host: String,
    pub request: Request,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// What have you got? A job without GPUs needs no probe. A `newcomer` is not offered cards that the queue wants.
    Survey {
        probe: bool,
        workdir: Option<Workdir>,
        newcomer: Option<Box<(AttemptId, Ticket)>>,
        /// A supervisor is worth starting ahead.
        expects_start: bool,
    },
    /// Hand these tickets to the runner, and see that there is one.
    HandOver(Vec<AttemptId>),
    Start(Start),
    /// Act on these attempts' `cancel` files now.
    Cancel(Vec<AttemptId>),
    /// Settle those of these attempts whose holders are dead, and if asked, revive the runner.
    Settle {
        attempts: Vec<AttemptId>,
        revive: bool,
    },
    Sweep(Sweep),
    /// With its cards, as the host has reported them.
    Book(Box<Booking>, Vec<Gpu>),
    Unbook(Box<Booking>),
    Checkup,
    /// After the reply, the session belongs to this attempt's [terminal](crate::terminal).
    Attach(AttemptId),
    Unshared(Box<Errand>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub attempt: AttemptId,
    /// As surveyed.
    pub gpus: Vec<Gpu>,
    pub needs: Needs,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sweep {
    /// Locks that may be this host's, besides those of the cards that it finds.
    pub names: Vec<LockName>,
    pub attempts: Vec<AttemptId>,
    pub force: bool,
    pub revive: bool,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    View(HostView),
    /// The host is fine, but would run the job in the wrong folder.
    NoWorkdir(String),
    Start(Outcome),
    Done,
    Swept(Swept),
    Book(BookOutcome),
    Checkup(Checkup),
    Unshared(Tidings),
    Fault(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Started {
        pid: i32,
    },
    /// A host without the shared disk has locked the cards, and waits to hear that this claim stands.
    Offered(Box<Claim>),
    /// Someone else has the claim: an earlier try, or a cancel.
    Claimed,
    Locked {
        uuid: String,
        hold: Hold,
    },
    /// The fresh probe disagreed with the survey. Here are the cards as they are now.
    Changed(Vec<Gpu>),
    NoFreeCore,
    OverLimit(String),
    /// Its user has put it on hold.
    Withheld,
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BookOutcome {
    /// From then on, which is later than asked if that time has come meanwhile.
    Booked(Timestamp),
    Taken,
    OverLimit(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Swept {
    pub locks: Vec<SweptLock>,
    pub settled: Vec<(AttemptId, End)>,
    pub errors: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SweptLock {
    pub path: String,
    pub job_id: Option<String>,
    pub user: Option<String>,
    pub why: String,
    /// False for a lock in doubt that was left.
    pub stale: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkup {
    /// When the check-up ended, by the host's clock.
    pub clock: Timestamp,
    pub view: Result<HostView, String>,
    pub files: Result<(), String>,
    pub has_bash: bool,
    pub logout: Option<LogoutRisk>,
    pub unshared: Option<Site>,
}

pub fn frame<T: Serialize>(message: &T) -> Vec<u8> {
    let json = serde_json::to_vec(message).expect("messages are structs with text keys");
    [b"\n", MARKER, &json, b"\n"].concat()
}

/// The message in a line, if the line is a frame.
pub fn unframe<T: DeserializeOwned>(line: &[u8]) -> Option<serde_json::Result<T>> {
    line.strip_prefix(MARKER).map(serde_json::from_slice)
}

pub(crate) fn send<T: Serialize>(output: &mut impl Write, message: &T) -> io::Result<()> {
    output.write_all(&frame(message))?;
    output.flush()
}

/// The next message, or `None` at the end of the input.
pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<Option<T>> {
    loop {
        let mut line = Vec::new();
        input.by_ref().take(LONGEST_FRAME as u64).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            return Ok(None);
        }
        if let Some(message) = unframe(&line) {
            return Ok(Some(message?));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chatter_is_skipped_and_a_cut_frame_is_no_message() {
        let whole = [&b"Welcome!\nno newline"[..], &frame(&"a\nb")].concat();
        assert_eq!(receive::<String>(&mut &whole[..]).unwrap().as_deref(), Some("a\nb"));
        assert_eq!(receive::<String>(&mut &whole[..whole.len() - 1]).unwrap(), None);
    }
}
