//! The two kinds of host, behind one interface.

use gpudibs_jobs::{Answer, AttemptId, Workdir};
use gpudibs_policy::HostView;
use gpudibs_pool::Host;
use gpudibs_protocol::{
    AskSupervisor, AskToYield, Cancel, CheckWorkdir, CleanLocks, Cleaned, Diagnose, Diagnosis, HandOver,
    Settle, Settled, Start, StartOutcome, Survey, YieldOutcome,
};

use super::ssh::{Connections, Pending};
use super::synced::Worker;

/// What the launcher does with a host. Each method only asks, so that many hosts can be asked at once.
pub trait HostDriver {
    fn survey(&mut self, request: Survey) -> Pending<HostView>;

    fn check_workdir(&mut self, workdir: Workdir) -> Pending<()>;

    /// Locks the cards, verifies them, claims the attempt and starts it.
    fn start(&mut self, start: Start) -> Pending<StartOutcome>;

    /// Asks pre-emptible jobs to give way.
    fn ask_to_yield(&mut self, request: AskToYield) -> Pending<YieldOutcome>;

    fn ask_supervisor(&mut self, request: AskSupervisor) -> Pending<Answer>;

    /// Whether a claim in the pool shows that the host is running the attempt, even while its answer has not come.
    fn starts_on_claim(&self) -> bool;

    /// Hands tickets to the user's runner for the host, and starts one if there is none.
    fn hand_over(&mut self, attempts: Vec<AttemptId>) -> Pending<()>;

    /// Has the host act now on the cancels of these attempts.
    fn cancel(&mut self, attempts: Vec<AttemptId>) -> Pending<()>;

    fn settle(&mut self, request: Settle) -> Pending<Settled>;

    /// Brings the logs, results and ends of these attempts into the pool.
    fn fetch_results(&mut self, attempts: Vec<AttemptId>) -> Pending<Settled>;

    fn clean_locks(&mut self, request: CleanLocks) -> Pending<Cleaned>;

    fn diagnose(&mut self) -> Pending<Diagnosis>;
}

/// A host that sees the pool. Its helper does all the work.
pub struct SharedDisk<'a> {
    pub host: &'a Host,
    pub connections: &'a mut Connections,
}

impl HostDriver for SharedDisk<'_> {
    fn survey(&mut self, request: Survey) -> Pending<HostView> {
        self.connections.ask(self.host, request)
    }

    fn check_workdir(&mut self, workdir: Workdir) -> Pending<()> {
        self.connections.ask(self.host, CheckWorkdir(workdir))
    }

    fn start(&mut self, start: Start) -> Pending<StartOutcome> {
        self.connections.ask(self.host, start)
    }

    fn ask_to_yield(&mut self, request: AskToYield) -> Pending<YieldOutcome> {
        self.connections.ask(self.host, request)
    }

    fn ask_supervisor(&mut self, request: AskSupervisor) -> Pending<Answer> {
        self.connections.ask(self.host, request)
    }

    fn starts_on_claim(&self) -> bool {
        true
    }

    fn hand_over(&mut self, attempts: Vec<AttemptId>) -> Pending<()> {
        self.connections.ask(self.host, HandOver(attempts))
    }

    fn cancel(&mut self, attempts: Vec<AttemptId>) -> Pending<()> {
        self.connections.ask(self.host, Cancel(attempts))
    }

    fn settle(&mut self, request: Settle) -> Pending<Settled> {
        self.connections.ask(self.host, request)
    }

    /// Nothing is fetched, since jobs on such a host write into the pool themselves.
    fn fetch_results(&mut self, _attempts: Vec<AttemptId>) -> Pending<Settled> {
        Pending::ready(Settled::default())
    }

    fn clean_locks(&mut self, request: CleanLocks) -> Pending<Cleaned> {
        self.connections.ask(self.host, request)
    }

    fn diagnose(&mut self) -> Pending<Diagnosis> {
        self.connections.ask(self.host, Diagnose)
    }
}

/// A host without the shared disk. A [`Worker`] thread on this machine does the part that needs the pool.
pub struct Synced<'a>(pub &'a mut Worker);

impl HostDriver for Synced<'_> {
    fn survey(&mut self, request: Survey) -> Pending<HostView> {
        self.0.run(|host| host.survey_for(request))
    }

    fn check_workdir(&mut self, workdir: Workdir) -> Pending<()> {
        self.0.run(move |host| host.check_required_paths(&workdir))
    }

    fn start(&mut self, start: Start) -> Pending<StartOutcome> {
        self.0.run(move |host| host.start(&start))
    }

    fn ask_to_yield(&mut self, request: AskToYield) -> Pending<YieldOutcome> {
        self.0.run(|host| host.ask(request))
    }

    fn ask_supervisor(&mut self, request: AskSupervisor) -> Pending<Answer> {
        self.0.run(|host| host.ask_supervisor(request))
    }

    /// The claim is linked on this machine, before the host is told of it.
    fn starts_on_claim(&self) -> bool {
        false
    }

    fn hand_over(&mut self, attempts: Vec<AttemptId>) -> Pending<()> {
        self.0.run(move |host| host.push_and_hand_over(&attempts))
    }

    fn cancel(&mut self, attempts: Vec<AttemptId>) -> Pending<()> {
        self.0.run(move |host| host.cancel(&attempts))
    }

    fn settle(&mut self, request: Settle) -> Pending<Settled> {
        self.0.run(|host| host.settle(request))
    }

    fn fetch_results(&mut self, attempts: Vec<AttemptId>) -> Pending<Settled> {
        self.settle(Settle { attempts, revive: false })
    }

    fn clean_locks(&mut self, request: CleanLocks) -> Pending<Cleaned> {
        self.0.run(|host| host.clean_locks(request))
    }

    fn diagnose(&mut self) -> Pending<Diagnosis> {
        self.0.run(|host| host.ask(Diagnose))
    }
}
