//! What the runner loop needs of a host: to look at its cards, to start jobs there, and to wait for news of it.

use std::sync::Arc;
use std::time::Duration;

use gpudibs_jobs::Ticket;
use gpudibs_policy::{HostView, YieldRequest};
use gpudibs_pool::{Host, Pool};
use gpudibs_protocol::Start;

use crate::{HostScheduler, RunnerSlot};

/// A host that a runner serves: either the runner's own machine, or a host without the shared disk, reached by ssh.
pub trait RunnerHost {
    /// Called whenever the runner has taken its slot.
    fn begin(&mut self, _slot: &RunnerSlot) -> Result<(), RunnerError> {
        Ok(())
    }

    /// Whether this kind of runner is still the one for the host, by the pool's settings.
    fn can_serve(&self, _host: &Host) -> bool {
        true
    }

    fn use_settings(&mut self, pool: Arc<Pool>) -> Result<(), RunnerError>;

    /// `None` while a change on the host is left to the lead runner.
    fn look(
        &mut self,
        scheduler: &mut HostScheduler,
        news: TicketNews,
    ) -> Result<Option<HostLook>, RunnerError>;

    /// Tells another user's runner that it is their turn.
    fn call(&self, _user: &str) {}

    /// Asks pre-emptible jobs to give way. Later looks show the request, unless another job has come first.
    fn ask_to_yield(&mut self, request: YieldRequest) -> Result<(), RunnerError>;

    /// The outcome goes to [`HostScheduler::note_outcome`], now or in a later call.
    fn start(&mut self, scheduler: &mut HostScheduler, start: Start, ticket: &Ticket);

    /// Sees to probes, dead jobs and suspect tickets. Returns how long the runner may sleep.
    fn maintain(&mut self, scheduler: &mut HostScheduler, view: &HostView) -> Duration;

    /// Drops all that it remembers of the host.
    fn review(&mut self) {}

    /// Whether work is under way that the runner must not leave.
    fn is_busy(&self) -> bool;

    /// Whether one of the user's jobs runs on the host.
    fn runs_a_job(&self) -> bool;

    /// Sleeps until something changes, or for `longest` at most.
    fn wait(&mut self, scheduler: &mut HostScheduler, longest: Duration) -> Wakeup;

    /// Called when the runner has left its slot, before its last look for work.
    fn wind_up(&mut self);
}

/// What has happened to the user's tickets since the last look at the host.
#[derive(Clone, Copy, PartialEq)]
pub enum TicketNews {
    Nothing,
    Changed,
    /// A command has just handed the runner a job.
    Mail,
}

/// The state of the host, as the runner sees it in one round.
#[derive(Clone, Default)]
pub struct HostLook {
    /// Starts that are under way count as if they had their locks.
    pub view: HostView,
    /// False until a probe has succeeded.
    pub knows_cards: bool,
    pub probe_fault: Option<String>,
    /// The UUIDs of the cards that are about to be locked.
    pub claimed: Vec<String>,
    /// A start has just failed for a reason of the host's, so no other is to be tried yet.
    pub is_backing_off: bool,
    pub is_lead: bool,
    /// The only free cards have just been released, and the lead runner is to say whose turn it is.
    pub is_left_to_lead: bool,
}

/// What the runner is to read after a sleep.
#[derive(Clone, Copy, Default)]
pub struct Wakeup {
    pub inbox: bool,
    /// The tickets have changed. The runner of a full host reads them only once a card is free.
    pub tickets: bool,
    /// The tickets and the settings are to be read even on a full host.
    pub is_urgent: bool,
    /// The runner has been [called](crate::HostSockets::call).
    pub is_called: bool,
}

impl Wakeup {
    pub const ALL: Wakeup = Wakeup { inbox: true, tickets: true, is_urgent: true, is_called: false };

    pub fn add(&mut self, more: Wakeup) {
        self.inbox |= more.inbox;
        self.tickets |= more.tickets;
        self.is_urgent |= more.is_urgent;
        self.is_called |= more.is_called;
    }
}

#[derive(Debug, thiserror::Error)]
pub enum RunnerError {
    #[error(transparent)]
    Pool(#[from] gpudibs_pool::Error),
    /// The runner tries again.
    #[error("{0}")]
    Host(String),
    /// The runner leaves, and the user's next command starts another.
    #[error("{0}")]
    Fatal(String),
}
