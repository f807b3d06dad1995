//! The runner: starts one user's waiting jobs on one host, and leaves when none could run there.
//!
//! Thousands of runners may share one file server, so a round works from memory. While the host has a card to give, the
//! runner polls the time of the tickets' folder. Otherwise it is **asleep**, and polls one file once a minute.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpudibs_jobs::rests::CardRecords;
use gpudibs_jobs::{Attempt, Ticket, Tickets};
use gpudibs_policy::{Criteria, Gpu, HostView, Preemption, Rules, best_offer};
use gpudibs_pool::{Hints, Host, OrLog, Pool, WithPath, account, error_log};
use gpudibs_protocol::Start;

use crate::runner_status::RunnerStatus;
use crate::scheduler::{Decision, SchedulerInput};
use crate::settings_watch::{Occasion, SettingsWatch};
use crate::status_writer::StatusWriter;
use crate::wake_marker::WakeMarker;
use crate::{HostLook, HostScheduler, RunnerError, RunnerHost, RunnerSlot, TicketNews, Wakeup};

/// How often the runner looks at what other machines have written.
const POLL: Duration = Duration::from_millis(1200);
/// How often a runner that is asleep checks that its own jobs live, which takes no call to the file server.
const ROUND_ASLEEP: Duration = Duration::from_secs(5);
/// The same, while it is another user's turn.
const POLL_WHILE_YIELDING: Duration = Duration::from_millis(500);
/// How often the runner reads everything anew, in case it has missed a change: beside a free card, and asleep.
const REVIEW: Duration = Duration::from_secs(300);
const REVIEW_ASLEEP: Duration = Duration::from_secs(3600);

type Result<T> = std::result::Result<T, RunnerError>;

pub struct Runner<H> {
    pool: Arc<Pool>,
    slot: RunnerSlot,
    host: H,
    scheduler: HostScheduler,
    /// The last look at the host that succeeded.
    look: HostLook,
    /// The pool's rules for choosing, as they follow from what is known of the host.
    rules: Option<Rules>,
    /// How the user's jobs have fared on this host's cards.
    card_records: CardRecords,
    is_asleep: bool,
    wake_marker: WakeMarker,
    to_read: Wakeup,
    polled_at: Instant,
    settings: SettingsWatch,
    reviewed_at: Instant,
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
            wake_marker: WakeMarker::open(&pool),
            card_records: CardRecords::default(),
            is_asleep: false,
            pool,
            slot,
            host,
            look: HostLook::default(),
            rules: None,
            to_read: Wakeup::ALL,
            polled_at: now,
            settings: SettingsWatch::new(),
            reviewed_at: now,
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
            let is_watched = self
                .scheduler
                .mine
                .entries
                .iter()
                .any(|entry| entry.ticket.needs.spans_hosts() && !entry.is_claimed);
            if !writer.tell(status, self.scheduler.neighbours.has_old_runner, is_watched) {
                return Ok(Stopped::ForGood);
            }
            self.to_read.add(self.host.wait(&mut self.scheduler, pause));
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
        if self.scheduler.tickets().all(|ticket| ticket.held)
            && !self.is_asleep
            && self.pool.settings.hosts.len() > 1
        {
            Tickets::of(&self.pool, &account::my_name())?
                .map(|tickets| tickets.wake_runners().or_log("wake the runners"));
        }
        Ok(self.has_work() && self.slot.take(&self.pool)?)
    }

    /// Starts what can be started, and fills in the status.
    fn round(&mut self, status: &mut RunnerStatus) -> Result<Next> {
        let pool = self.pool.clone();
        let is_called = std::mem::take(&mut self.to_read.is_called);
        let is_urgent =
            std::mem::take(&mut self.to_read.is_urgent) | is_called | self.wake_marker.has_changed(&pool);
        let has_mail =
            std::mem::take(&mut self.to_read.inbox) && self.scheduler.empty_inbox(&pool, &self.slot)?;
        let must_read = is_urgent || has_mail;
        self.to_read.tickets |= is_urgent;
        self.settings.may_have_changed |= is_urgent;
        let (is_in_play, mut has_news) = self.read_and_look(must_read, has_mail)?;

        let (rules, listed) = (self.rules(), pool.settings.host(self.slot.host()));
        let settings_allow = listed.enabled && self.settings.fault.is_none() && self.host.can_serve(&listed);
        let mut decision = Decision::default();
        if is_in_play && settings_allow && !self.look.is_backing_off {
            let HostLook { view, claimed, is_lead, .. } = &self.look;
            let input = SchedulerInput { view, rules: &rules, claimed, is_lead: *is_lead, is_called };
            decision = self.scheduler.decide(&pool, input)?;
            decision.calls.iter().for_each(|user| self.host.call(user));
        } else {
            self.scheduler.end_gatherings();
        }
        let acts = !decision.starts.is_empty() || !decision.preemptions.is_empty();
        let is_idle = !acts && !decision.yields;
        let occasion = match () {
            () if acts => Occasion::Start,
            () if !settings_allow => Occasion::Forbidden,
            () if self.is_asleep => Occasion::Asleep,
            () => Occasion::Awake,
        };
        if self.settings.is_due(occasion) && self.reread_settings()? {
            (has_news, self.to_read.is_urgent) = (true, true);
        } else {
            // The starts may fill the host, so the next round looks at that before it reads any ticket.
            self.is_asleep |= !decision.starts.is_empty();
            decision.starts.into_iter().for_each(|(key, gpus)| self.start(key, gpus, &rules));
            for (key, preemption) in &decision.preemptions {
                self.preempt(*key, preemption, &rules)?;
                (has_news, self.to_read.is_urgent) = (true, true);
            }
        }
        // A long list is read after the starts, so that a free card does not wait for it.
        if (is_in_play || !self.is_asleep) && self.scheduler.mine().list_if_due(&pool) {
            (has_news, self.to_read.is_urgent) = (true, true);
        }
        if is_idle && self.reviewed_at.elapsed() > if self.is_asleep { REVIEW_ASLEEP } else { REVIEW } {
            self.review();
        }
        let longest_pause = self.host.maintain(&mut self.scheduler, &self.look.view);
        if !self.has_work() || (self.scheduler.mine().is_missing && pool.is_removed()) {
            return Ok(Next::Leave);
        }
        self.fill_in(status, &listed);
        let poll =
            if decision.yields { POLL_WHILE_YIELDING } else { POLL.saturating_sub(self.polled_at.elapsed()) };
        Ok(Next::Sleep(match () {
            () if has_news => Duration::ZERO,
            () if self.is_asleep && !is_in_play => ROUND_ASLEEP.min(longest_pause),
            () => self.scheduler.at_most(poll).min(longest_pause),
        }))
    }

    /// Reads the tickets unless the runner is asleep, and looks at the host. Returns whether there is anything to
    /// decide, and whether another round is due at once.
    fn read_and_look(&mut self, must_read: bool, has_mail: bool) -> Result<(bool, bool)> {
        let (edition, has_read) = (self.scheduler.mine.edition, must_read || !self.is_asleep);
        let mut has_news = has_read && self.read_tickets(must_read)?;
        let news = match () {
            () if has_mail => TicketNews::Mail,
            () if must_read || self.scheduler.mine.edition != edition => TicketNews::Changed,
            () => TicketNews::Nothing,
        };
        let Some(mut look) = self.host.look(&mut self.scheduler, news)? else { return Ok((false, has_news)) };
        self.card_records.mark(&mut look.view);
        let (has_changed, has_met_cards) =
            (look.view != self.look.view, look.knows_cards && !self.look.knows_cards);
        let hardware = |view: &HostView| (view.arch, view.cards.len());
        self.rules.take_if(|_| hardware(&look.view) != hardware(&self.look.view));
        self.look = look;
        self.is_asleep = self.look.is_left_to_lead || !self.has_room();
        let has_rest = self.look.view.cards.iter().any(|card| !card.rests.is_empty());
        if !self.is_asleep && (has_changed || must_read || (has_rest && news == TicketNews::Changed)) {
            self.card_records = CardRecords::of(&self.pool, &self.look.view);
            self.card_records.mark(&mut self.look.view);
        }
        if !self.is_asleep && has_read && self.scheduler.mine.conditions_are_stale {
            has_news |= self.read_tickets(false)?;
        } else if !self.is_asleep && !has_read {
            let wants_cores =
                |scheduler: &HostScheduler| scheduler.tickets().any(|ticket| ticket.needs.gpus == 0);
            // The host has been looked at for the jobs that were known.
            has_news = self.read_tickets(true)? || wants_cores(&self.scheduler);
        }
        Ok((must_read || has_met_cards || !self.is_asleep, has_news))
    }

    /// Whether the host has a card to give, or room for one of the known jobs that need none. Without a job that needs
    /// a GPU the cards are not probed, and so any of them may be free.
    fn has_room(&mut self) -> bool {
        let (rules, view) = (self.rules(), &self.look.view);
        let mut unusual =
            self.scheduler.tickets().filter(|ticket| !ticket.held && ticket.needs.may_fit_a_full_host());
        !self.scheduler.needs_gpus()
            || view.has_anything_to_give(&rules)
            || !view.requests.is_empty()
            || unusual.any(|ticket| best_offer(view, Criteria::new(&ticket.needs, &rules)).is_some())
    }

    fn fill_in(&self, status: &mut RunnerStatus, listed: &Host) {
        let needs_gpus = self.scheduler.tickets().any(|ticket| ticket.needs.gpus > 0);
        status.fault =
            self.settings.fault.clone().or_else(|| (!listed.enabled).then(|| listed.disabled_reason()));
        status.probe_fault = self.look.probe_fault.clone();
        status.view = (self.look.knows_cards || !needs_gpus).then(|| self.look.view.clone());
        status.reserved_for = self.scheduler.reserved_for.clone();
        status.drains_for = self.scheduler.drains_for.clone();
        status.gatherings = self.scheduler.shown_gatherings();
        status.refused = self.scheduler.refused.clone();
    }

    /// Returns whether it has skipped a job, whose dependants may be next. `is_due` has the folder polled ahead of its
    /// time.
    fn read_tickets(&mut self, is_due: bool) -> Result<bool> {
        let (mine, has_changed) = (self.scheduler.mine(), std::mem::take(&mut self.to_read.tickets));
        if has_changed || is_due || self.polled_at.elapsed() >= POLL {
            mine.catch_up(&self.pool, has_changed);
            // After a long sleep, most of the jobs in memory may have started elsewhere.
            if self.polled_at.elapsed() > 2 * POLL {
                mine.list_if_due(&self.pool);
            }
            self.polled_at = Instant::now();
        }
        let has_skipped = mine.skip_jobs_with_failed_dependencies(&self.pool)?;
        self.to_read.is_urgent |= has_skipped;
        Ok(has_skipped)
    }

    fn rules(&mut self) -> Rules {
        self.rules.get_or_insert_with(|| Hints::rules_on(&self.pool, &self.look.view)).clone()
    }

    /// Whether a ticket could be served here, or may be waiting for a job that runs here.
    fn has_work(&mut self) -> bool {
        let (rules, host) = (self.rules(), self.pool.settings.host(self.slot.host()));
        let is_listed = self.pool.settings.hosts.iter().any(|listed| listed.name == host.name);
        let could_fit = |ticket: &Ticket| {
            (!self.look.knows_cards && ticket.needs.gpus > 0)
                || self.look.view.could_ever_fit(Criteria::new(&ticket.needs, &rules))
        };
        let waiting = || self.scheduler.tickets().filter(|ticket| !ticket.held);
        let suits = waiting()
            .any(|ticket| host.takes(&ticket.needs) && (self.has_suited || (is_listed && could_fit(ticket))));
        let may_be_awaited = || waiting().any(|ticket| ticket.has_dependencies()) && self.host.runs_a_job();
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
            revision: ticket.revision,
            round: None,
        };
        self.host.start(&mut self.scheduler, start, &ticket);
    }

    /// Asks the job's victims to give way, unless another host makes room for it.
    fn preempt(&mut self, key: usize, preemption: &Preemption, rules: &Rules) -> Result<()> {
        let entry = &mut self.scheduler.mine().entries[key];
        let may_ask = Attempt::open_mine(&self.pool, &entry.id)
            .and_then(|attempt| attempt.begin_preempting(&self.pool, self.slot.host(), &entry.ticket.needs));
        // A job across hosts stays in the plans, which keep its cards until its other hosts are ready.
        if !(entry.ticket.needs.spans_hosts() && matches!(may_ask, Ok(true))) {
            entry.await_victims();
        }
        if !may_ask? {
            return Ok(());
        }
        let criteria = Criteria::new(&entry.ticket.needs, rules);
        self.host.ask_to_yield(preemption.request(entry.id.job.as_str(), &account::my_name(), criteria))
    }

    /// Returns whether the settings have changed.
    fn reread_settings(&mut self) -> Result<bool> {
        let Some(pool) = self.settings.reread(&self.pool)? else { return Ok(false) };
        (self.pool, self.rules) = (pool, None);
        self.scheduler.mark_conditions_stale();
        self.host.use_settings(self.pool.clone()).map(|()| true)
    }

    fn review(&mut self) {
        (self.reviewed_at, self.rules, self.to_read) = (Instant::now(), None, Wakeup::ALL);
        self.scheduler.review();
        self.host.review();
        self.slot.register(&self.pool);
    }
}
