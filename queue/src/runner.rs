//! The runner: starts one user's waiting jobs on one host, and leaves when none could run there.
//!
//! Thousands of runners may poll one file server. So a round works from memory, and while nothing changes its only call
//! is for the time of the tickets' folder.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpudibs_jobs::Ticket;
use gpudibs_policy::{Criteria, Gpu, Rules};
use gpudibs_pool::{Hints, Pool, WithPath, error_log};
use gpudibs_protocol::Start;

use crate::runner_status::RunnerStatus;
use crate::scheduler::{Decision, SchedulerInput};
use crate::status_writer::StatusWriter;
use crate::{HostLook, HostScheduler, RunnerError, RunnerHost, RunnerSlot, Wakeup};

/// How often the runner looks at what other machines have written.
const POLL: Duration = Duration::from_millis(1200);
/// The same, while it is another user's turn.
const POLL_WHILE_YIELDING: Duration = Duration::from_millis(100);
/// How old the settings may be: when a job is to start, while they forbid any start, and otherwise.
const SETTINGS_AT_START: Duration = Duration::from_secs(2);
const SETTINGS_IN_THE_WAY: Duration = Duration::from_secs(10);
const SETTINGS_AT_REST: Duration = Duration::from_secs(60);
/// How often the runner reads everything anew, in case it has missed a change.
const REVIEW: Duration = Duration::from_secs(300);

type Result<T> = std::result::Result<T, RunnerError>;

pub struct Runner<H> {
    pool: Arc<Pool>,
    slot: RunnerSlot,
    host: H,
    scheduler: HostScheduler,
    /// The last look at the host that succeeded.
    look: HostLook,
    /// The pool's rules for choosing, once the cards are known.
    rules: Option<Rules>,
    to_read: Wakeup,
    polled_at: Instant,
    settings_read_at: Instant,
    reviewed_at: Instant,
    /// What is wrong with the settings as they are now.
    settings_fault: Option<String>,
    /// A job has been seen to suit this host, so one odd probe or setting must not make the runner leave.
    has_suited: bool,
}

enum Next {
    Sleep(Duration),
    Leave,
}

/// Why the runner has stopped serving.
enum Stopped {
    NoWork,
    /// The pool is gone, another runner has the slot, or the runner has given it up.
    ForGood,
}

impl<H: RunnerHost> Runner<H> {
    /// The caller has taken the slot.
    pub fn new(pool: Arc<Pool>, slot: RunnerSlot, host: H) -> Runner<H> {
        let now = Instant::now();
        Runner {
            scheduler: HostScheduler::new(slot.host()),
            pool,
            slot,
            host,
            look: HostLook::default(),
            rules: None,
            to_read: Wakeup::ALL,
            polled_at: now,
            settings_read_at: now,
            reviewed_at: now,
            settings_fault: None,
            has_suited: false,
        }
    }

    pub fn run(mut self) -> Result<()> {
        while let Stopped::NoWork = self.serve()? {
            if !self.leave_or_come_back()? {
                break;
            }
        }
        Ok(())
    }

    fn serve(&mut self) -> Result<Stopped> {
        self.host.begin(&self.slot)?;
        let writer = StatusWriter::start(self.pool.clone(), self.slot.clone())
            .with_path("start a runner for", self.pool.path())?;
        self.to_read = Wakeup::ALL;
        loop {
            let mut status = RunnerStatus::blank(&self.pool);
            let pause = match self.round(&mut status) {
                Ok(Next::Sleep(pause)) => pause,
                Ok(Next::Leave) => break,
                Err(_) if self.pool.is_removed() => return Ok(Stopped::ForGood),
                Err(error @ RunnerError::Fatal(_)) => {
                    error_log::write(error);
                    writer.stop();
                    return Ok(self.slot.leave(&self.pool).map(|_| Stopped::ForGood)?);
                }
                Err(error @ RunnerError::Host(_)) if !self.has_work() => {
                    error_log::write(error);
                    break;
                }
                Err(error) => {
                    error_log::write(&error);
                    status.fault = Some(error.to_string());
                    POLL
                }
            };
            if !writer.tell(status) {
                return Ok(Stopped::ForGood);
            }
            let news = self.host.wait(&mut self.scheduler, pause);
            self.to_read.inbox |= news.inbox;
            self.to_read.tickets |= news.tickets;
        }
        writer.stop();
        Ok(Stopped::NoWork)
    }

    /// Leaves the slot, and then looks once more: a submit that still saw this runner has started no other.
    /// Returns whether the runner has the slot after all.
    fn leave_or_come_back(&mut self) -> Result<bool> {
        if !self.slot.leave(&self.pool)? {
            return Ok(true);
        }
        self.host.wind_up();
        self.scheduler.mine().refresh(&self.pool);
        Ok(self.has_work() && self.slot.take(&self.pool)?)
    }

    /// Starts what can be started, and fills in the status.
    fn round(&mut self, status: &mut RunnerStatus) -> Result<Next> {
        let pool = self.pool.clone();
        let has_mail = self.read_tickets()?;
        let mut has_news = self.scheduler.skip_jobs_with_failed_dependencies(&pool)?;
        self.look = self.host.look(&mut self.scheduler, has_mail)?;

        let (rules, listed) = (self.rules(), pool.settings.host(self.slot.host()));
        let settings_allow = listed.enabled && self.settings_fault.is_none() && self.host.can_serve(&listed);
        let mut decision = Decision::default();
        if settings_allow && !self.look.is_backing_off {
            let input = SchedulerInput { view: &self.look.view, rules: &rules, claimed: &self.look.claimed };
            decision = self.scheduler.decide(&pool, input)?;
        }
        let oldest_settings = match (decision.starts.is_empty(), settings_allow) {
            (false, _) => SETTINGS_AT_START,
            (true, false) => SETTINGS_IN_THE_WAY,
            (true, true) => SETTINGS_AT_REST,
        };
        if self.settings_read_at.elapsed() > oldest_settings && self.reread_settings()? {
            has_news = true;
        } else {
            decision.starts.into_iter().for_each(|(key, gpus)| self.start(key, gpus, &rules));
        }
        // A long list is read after the starts, so that a free card does not wait for it.
        has_news |= self.scheduler.mine().list_if_due(&pool);
        if self.reviewed_at.elapsed() > REVIEW {
            self.review();
        }
        let longest_pause = self.host.maintain(&mut self.scheduler, &self.look.view);
        if !self.has_work() || (self.scheduler.mine().is_missing && pool.is_removed()) {
            return Ok(Next::Leave);
        }

        let needs_gpus = self.scheduler.tickets().any(|ticket| ticket.needs.gpus > 0);
        status.fault =
            self.settings_fault.clone().or_else(|| (!listed.enabled).then(|| listed.disabled_reason()));
        status.probe_fault = self.look.probe_fault.clone();
        status.view = (self.look.knows_cards || !needs_gpus).then(|| self.look.view.clone());
        status.reserved_for = self.scheduler.reserved_for.clone();
        status.refused = self.scheduler.refused.clone();
        let poll =
            if decision.yields { POLL_WHILE_YIELDING } else { POLL.saturating_sub(self.polled_at.elapsed()) };
        Ok(Next::Sleep(if has_news {
            Duration::ZERO
        } else {
            self.scheduler.at_most(poll).min(longest_pause)
        }))
    }

    /// Returns whether a job has been handed over.
    fn read_tickets(&mut self) -> Result<bool> {
        let has_mail = self.to_read.inbox && self.scheduler.empty_inbox(&self.pool, &self.slot)?;
        if self.to_read.tickets || self.polled_at.elapsed() >= POLL {
            self.scheduler.mine().catch_up(&self.pool, self.to_read.tickets);
            self.polled_at = Instant::now();
        }
        self.to_read = Wakeup::default();
        Ok(has_mail)
    }

    fn rules(&mut self) -> Rules {
        if self.look.view.cards.is_empty() {
            self.rules = None;
            return self.pool.settings.select.clone();
        }
        self.rules.get_or_insert_with(|| Hints::rules_on(&self.pool, &self.look.view)).clone()
    }

    /// Whether a ticket could be served here, or may be waiting for a job that runs here.
    fn has_work(&mut self) -> bool {
        let (rules, host) = (self.rules(), self.pool.settings.host(self.slot.host()));
        let is_listed = self.pool.settings.hosts.iter().any(|listed| listed.name == host.name);
        let could_fit = |ticket: &Ticket| {
            !self.look.knows_cards
                || ticket.needs.gpus == 0
                || self.look.view.could_ever_fit(Criteria::new(&ticket.needs, &rules))
        };
        let waiting = || self.scheduler.tickets().filter(|ticket| !ticket.held);
        let suits = waiting()
            .any(|ticket| host.takes(&ticket.needs) && (self.has_suited || (is_listed && could_fit(ticket))));
        let may_be_awaited = || waiting().any(|ticket| !ticket.after.is_empty()) && self.host.runs_a_job();
        let has_work = self.host.is_busy() || (self.host.can_serve(&host) && (suits || may_be_awaited()));
        self.has_suited |= suits && self.look.knows_cards;
        has_work
    }

    /// `key` is the job's position in the user's list.
    fn start(&mut self, key: usize, gpus: Vec<Gpu>, rules: &Rules) {
        let entry = &self.scheduler.mine().entries[key];
        let ticket = entry.ticket.clone();
        let start = Start {
            attempt: entry.id.clone(),
            gpus,
            needs: Criteria::new(&ticket.needs, rules).spelled_out(),
        };
        self.host.start(&mut self.scheduler, start, &ticket);
    }

    /// Returns whether the settings have changed.
    fn reread_settings(&mut self) -> Result<bool> {
        self.settings_read_at = Instant::now();
        if self.settings_fault.is_none() && !self.pool.has_other_settings() {
            return Ok(false);
        }
        self.rules = None;
        self.scheduler.mark_conditions_stale();
        let path = self.pool.present_path();
        if !self.pool.is_at(&path) {
            return Err(RunnerError::Fatal(format!("the pool is no longer at {}", path.display())));
        }
        match Pool::open(&path) {
            Ok(pool) => (self.pool, self.settings_fault) = (Arc::new(pool), None),
            Err(error) if self.pool.is_removed() => return Err(error.into()),
            Err(error) => self.settings_fault = Some(error.to_string()),
        }
        self.host.use_settings(self.pool.clone()).map(|()| true)
    }

    fn review(&mut self) {
        (self.reviewed_at, self.rules, self.to_read) = (Instant::now(), None, Wakeup::ALL);
        self.scheduler.review();
        self.host.review();
        self.slot.register(&self.pool);
    }
}
