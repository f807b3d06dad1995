//! The requests that every host answers, and their replies.

use std::net::{IpAddr, SocketAddr};

use gpudibs_jobs::{AttemptId, End, Ticket, Workdir};
use gpudibs_locks::{Booking, Holder, LockName};
use gpudibs_policy::{Gpu, HostView, Network};
use gpudibs_pool::Timestamp;
use gpudibs_pool::error_log::RecentErrors;
use gpudibs_process::logind::LogoutRisk;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fault::HostFault;
use crate::synced::Site;

/// Asks for the host's cards and locks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// False for a job without GPUs, which needs only the count of free cores.
    pub probe: bool,
    /// The survey fails unless the host sees this folder.
    pub workdir: Option<Workdir>,
    /// The job that is being submitted. It is not shown the cards that jobs ahead of it in the queue would get.
    pub newcomer: Option<Box<(AttemptId, Ticket)>>,
    /// A start is likely to follow, so a supervisor is worth starting ahead.
    pub expects_start: bool,
}

impl Survey {
    pub fn of_gpus() -> Survey {
        Survey { probe: true, ..Survey::default() }
    }
}

/// Fails unless the host sees this folder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckWorkdir(pub Workdir);

/// Hands these tickets to the user's runner for the host, and starts one if there is none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HandOver(pub Vec<AttemptId>);

/// Installs, or for false removes, the line in the user's crontab that starts their runner after a reboot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Autostart(pub bool);

/// Has the host act on these attempts' `cancel` files now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cancel(pub Vec<AttemptId>);

/// Puts a request to the supervisor of a running attempt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AskSupervisor {
    pub attempt: AttemptId,
    /// For a job across hosts, the node that is meant. Otherwise 0.
    pub rank: usize,
    pub request: gpudibs_jobs::SupervisorRequest,
}

/// Ends those of these attempts whose holders are dead.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settle {
    pub attempts: Vec<AttemptId>,
    /// Also start the user's runner, if there is none.
    pub revive: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settled {
    pub ends: Vec<(AttemptId, End)>,
    pub errors: Vec<String>,
    /// The user had no runner that was at work, and one has been started.
    pub has_started_runner: bool,
}

/// Removes stale locks, and then settles.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CleanLocks {
    /// Locks that may be this host's, besides those of the cards that it finds.
    pub names: Vec<LockName>,
    pub settle: Settle,
    /// Also remove the host's locks whose holder it cannot judge.
    pub force: bool,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cleaned {
    pub locks: Vec<CleanedLock>,
    pub settled: Settled,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CleanedLock {
    pub path: String,
    pub job_id: Option<String>,
    pub user: Option<String>,
    pub why: String,
    /// False for a lock in doubt that was left.
    pub stale: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Book {
    pub booking: Booking,
    /// Its cards, as the host has reported them.
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BookOutcome {
    /// With the booking's start, which is later than asked if that time has come meanwhile.
    Booked(Timestamp),
    Taken,
    OverLimit(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unbook(pub Booking);

/// After the reply, the connection carries this attempt's [terminal](crate::terminal).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attach(pub AttemptId);

/// After the reply, the connection carries a [command](crate::terminal::ExecCommand) for this job's supervisor to run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exec(pub Holder);

/// Asks for a running job's processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListProcesses(pub Holder);

/// One of a job's processes. In a list, each comes after its parent.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobProcess {
    pub pid: i32,
    pub parent_pid: i32,
    /// The job's main program, which `GPUDIBS_PID` names.
    pub main: bool,
    /// As `ps` shows it, such as R, S or D.
    pub state: char,
    pub cpu_seconds: f64,
    pub ram_mb: u64,
    pub command: String,
    /// The TCP addresses at which it listens.
    pub listens: Vec<SocketAddr>,
}

/// For `doctor`: listens at this address until the connection ends, and greets each caller with the host's name.
/// The reply is the port.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listen(pub IpAddr);

/// For `doctor`: calls the hosts of these names, which [listen](Listen) there. The reply has those that it has not
/// reached, each with why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reach(pub Vec<(String, SocketAddr)>);

/// Asks for what `doctor` wants to know.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Diagnose;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Diagnosis {
    /// When the diagnosis ended, by the host's clock.
    pub clock: Timestamp,
    pub view: Result<HostView, HostFault>,
    pub files: Result<(), HostFault>,
    pub network: Result<Network, HostFault>,
    pub has_bash: bool,
    pub has_autostart: bool,
    pub logout: Option<LogoutRisk>,
    pub errors: Option<RecentErrors>,
    /// For a host without the shared disk.
    pub site: Option<Site>,
}
