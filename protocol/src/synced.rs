//! The part of the protocol that only a host without the shared disk speaks.

use std::collections::BTreeSet;

use gpudibs_jobs::artifacts::Taken;
use gpudibs_jobs::frozen::{OnlyCopy, Pruning};
use gpudibs_jobs::results::LeftOnHost;
use gpudibs_jobs::{AttemptId, CodeState, End, Spec, Usage, files};
use gpudibs_locks::Holder;
use gpudibs_pool::{OsText, Timestamp};
use serde::{Deserialize, Serialize};

use crate::start::Start;

/// Asks whether the host has this version of the code.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindCode(pub CodeVersion);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CodeLookup {
    Found(Tree),
    /// rsync is to fill the draft, and may copy from the basis. [`KeepCode`] or [`DropCode`] must be the next request.
    Wanted {
        draft: OsText,
        basis: Option<OsText>,
    },
    /// No version was named, and the pin has no tree.
    Missing,
    NoRsync,
}

/// rsync has filled the draft. The reply is `None` if the helper has no draft, since the connection is a new one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeepCode(pub CodeVersion);

/// rsync has failed to fill the draft.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DropCode;

/// Asks for a folder that rsync is to fill with what earlier jobs and attempts have left for this attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MakeInbox(pub AttemptId);

/// Has a supervisor lock and verify the cards, and offer its claim. Asked again, it gives the same offer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reserve {
    pub payload: JobPayload,
    pub start: Start,
}

/// Tells the host that these claims stand, and asks what has become of their runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watch(pub Vec<WatchedRun>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watched {
    /// In the order asked.
    pub runs: Vec<Progress>,
    /// When a lock last came or went on the host.
    pub locks_changed_at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListResults(pub AttemptId);

/// Has the host delete an attempt: the claim with this token does not stand, or all of its run has arrived.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forget {
    pub attempt: AttemptId,
    pub token: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadClock;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CodeVersion {
    pub sync_path: String,
    pub user: String,
    pub project: String,
    /// The name that ties the jobs of one command to one tree. Once a pin has been given a tree, it keeps it.
    pub pin: String,
    /// A digest of the code, if it is known for sure.
    pub version: Option<String>,
    pub git: Option<CodeState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tree {
    pub path: OsText,
    /// Where the user keeps what is not sent, such as data. The tree links to it.
    pub project: OsText,
    /// The state of git when the code was first sent under this pin.
    pub git: Option<CodeState>,
}

/// An attempt as the host is to run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobPayload {
    pub spec: Spec,
    pub environment: Vec<(OsText, OsText)>,
    /// What the activation's path may be on the host. The first that exists is taken.
    pub activation_paths: Vec<OsText>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WatchedRun {
    pub attempt: AttemptId,
    pub token: String,
    pub holder: Holder,
    pub remote_root: OsText,
    pub is_cancelled: bool,
    /// The attempt was updated as it was being claimed, so its supervisor must not start it.
    pub is_outdated: bool,
    /// How much of each log has come already.
    pub offsets: [u64; 2],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Progress {
    /// The supervisor has only now been told that its claim was accepted.
    Told,
    Alive {
        is_running: bool,
        usage: Option<Usage>,
        output: [OsText; 2],
    },
    Ended(End),
    NeverStarted,
    /// Its folder is gone, and with it any proof of whether it ran.
    Missing,
    Unknown(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Results {
    pub job_dir: OsText,
    pub records: Vec<OsText>,
    /// The job's own files in that folder, and the copies of its artifacts.
    pub own: Vec<OsText>,
    pub output_dir: OsText,
    pub output: Vec<OsText>,
    /// The files that were sent into `output_dir` from an earlier attempt, and are no longer there.
    pub deleted: Vec<OsText>,
    pub workdir: OsText,
    /// The artifacts that were too large to copy, and are still as the job left them.
    pub in_place: Vec<OsText>,
    pub taken: Option<Taken>,
    pub left: LeftOnHost,
}

/// Which versions of a user's code may go.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PruneCode {
    pub sync_path: String,
    pub user: String,
    /// The pins of the jobs that are not being deleted.
    pub live_pins: BTreeSet<String>,
    /// When those jobs were listed, by this host's clock. A newer pin is of a job that was not among them.
    pub listed_at: Timestamp,
    pub rule: Pruning,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PrunedCode {
    pub removed: Vec<OsText>,
    /// Output that exists nowhere else. With `with_results` it is among what was removed.
    pub only_copies: Vec<OnlyCopy>,
}

/// What `doctor` wants to know of a host without the shared disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub remote_root: OsText,
    pub has_rsync: bool,
    pub free_bytes: Option<u64>,
    /// The remote roots under which other jobs run here.
    pub other_roots: BTreeSet<String>,
}

impl Results {
    /// gpudibs's own files that a host may send back into a job's folder.
    pub const RECORDS: [&str; 6] =
        [files::STDOUT, files::STDERR, files::LOG_ORDER, files::SCRIPT, files::PID, files::USAGE];
}
