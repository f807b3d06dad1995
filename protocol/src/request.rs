//! Every request, with the type of its reply.

use gpudibs_policy::HostView;
use gpudibs_pool::{OsText, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::host::*;
use crate::start::{AskToYield, Start, StartOutcome, YieldOutcome};
use crate::synced::*;

pub trait Request: Clone + Into<AnyRequest> + Send + 'static {
    type Reply: Serialize + DeserializeOwned + Send + 'static;
}

macro_rules! requests {
    ($($request:ident => $reply:ty,)*) => {
        #[derive(Debug, Serialize, Deserialize)]
        pub enum AnyRequest {
            $($request(Box<$request>),)*
        }

        $(impl Request for $request {
            type Reply = $reply;
        }

        impl From<$request> for AnyRequest {
            fn from(request: $request) -> AnyRequest {
                AnyRequest::$request(request.into())
            }
        })*
    };
}

requests! {
    Survey => HostView,
    CheckWorkdir => (),
    Start => StartOutcome,
    AskToYield => YieldOutcome,
    AskSupervisor => gpudibs_jobs::Answer,
    HandOver => (),
    Autostart => (),
    Cancel => (),
    Settle => Settled,
    CleanLocks => Cleaned,
    Book => BookOutcome,
    Unbook => (),
    Attach => (),
    Exec => (),
    ListProcesses => Vec<JobProcess>,
    Diagnose => Diagnosis,
    Listen => u16,
    Reach => Vec<(String, String)>,

    FindCode => CodeLookup,
    KeepCode => Option<Tree>,
    DropCode => (),
    MakeInbox => OsText,
    Reserve => StartOutcome,
    Watch => Watched,
    ListResults => Results,
    Forget => (),
    ReadClock => Timestamp,
    PruneCode => PrunedCode,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    /// The pool's path. On a host without the shared disk, the name of the user's small pool there.
    pub pool: OsText,
    /// The pool's settings, for such a host.
    pub pool_toml: Option<String>,
    /// The name by which the pool knows the host.
    pub host: String,
    pub request: AnyRequest,
}
