//! The part of the protocol that only a host without the shared disk speaks.

use std::collections::BTreeSet;

use gpudibs_jobs::artifacts::Taken;
use gpudibs_jobs::frozen::{OnlyCopy, Pruning};
use gpudibs_jobs::results::LeftOnHost;
use gpudibs_jobs::{AttemptId, CodeState, End, Spec, Usage};
use gpudibs_locks::Holder;
use gpudibs_pool::{OsText, Timestamp};
use serde::{Deserialize, Serialize};

use crate::protocol::{Outcome, Start};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Errand {
    FindCode(CodeWish),
    /// rsync has filled the draft, or has failed to.
    KeepCode(CodeWish),
    DropCode,
    /// For what earlier jobs and attempts have left for this one. rsync is to fill it.
    MakeInbox(AttemptId),
    /// It may be asked again, and then gives the same offer.
    Offer(Box<Cargo>, Start),
    /// These claims stand. What has become of them?
    Watch(Vec<Watched>),
    ListResults(AttemptId),
    /// The claim with this token does not stand, or all of its run has arrived.
    Forget(AttemptId, String),
    ReadClock,
    PruneCode(CodePruning),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Tidings {
    HasCode(Tree),
    /// rsync is to fill the draft, and may copy from the basis.
    WantsCode {
        draft: OsText,
        basis: Option<OsText>,
    },
    LacksCode,
    LacksRsync,
    Start(Outcome),
    /// In the order asked, and with when a lock last came or went.
    Watched(Vec<Progress>, Timestamp),
    Results(Box<Results>),
    Forgotten,
    Inbox(OsText),
    Clock(Timestamp),
    Pruned(PrunedCode),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CodeWish {
    pub sync_path: String,
    pub user: String,
    pub project: String,
    /// Once this has been given a tree, it keeps it.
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
    /// Of the code as it was first sent under this pin.
    pub git: Option<CodeState>,
}

/// An attempt as the host is to run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cargo {
    pub spec: Spec,
    pub environment: Vec<(OsText, OsText)>,
    /// What the activation's path may be on the host. The first that exists is taken.
    pub activation_paths: Vec<OsText>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watched {
    pub attempt: AttemptId,
    pub token: String,
    pub holder: Holder,
    pub remote_root: OsText,
    pub is_cancelled: bool,
    /// How much of each log has come already.
    pub offsets: [u64; 2],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Progress {
    /// Its supervisor has only now been told.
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
    /// What that folder was sent from an earlier attempt, and no longer has.
    pub deleted: Vec<OsText>,
    pub workdir: OsText,
    /// The artifacts that were too large to copy, and are still as the job left them.
    pub in_place: Vec<OsText>,
    pub taken: Option<Taken>,
    pub left: LeftOnHost,
}

/// Which versions of a user's code may go.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CodePruning {
    pub sync_path: String,
    pub user: String,
    /// Those of the jobs that stay.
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
