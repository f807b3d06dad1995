//! The runner: starts one user's waiting jobs on one host, and leaves when none could run there.
//!
//! Thousands may poll one file server. So a round works from memory, and while nothing changes its
//! only call is for the time of the tickets' folder.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, index};
use gpudibs_policy::{Card, Criteria, Gpu, HostView, MachineLoad, Report, Rules};
use gpudibs_pool::{Hints, Pool, Result, Timestamp, account, load_history};

use super::cards::Cards;
use super::chores::{self, Chores};
use super::desk::{Decision, Desk, Outlook};
use super::presence::{Notice, Order, Post};
use super::pulse::{Alarm, Change, Heartbeat};
use super::roll;
use crate::probe::{Driver, Prober};
use crate::protocol::{Outcome, Start};
use crate::supervisor::Standby;
use crate::{detach, supervisor, survey};

/// How often it looks at what other machines have written.
const POLL: Duration = Duration::from_millis(1200);
const POLL_WHILE_YIELDING: Duration = Duration::from_millis(100);
/// How old the settings may be at a start, while they forbid any, and otherwise.
const SETTINGS_AT_START: Duration = Duration::from_secs(2);
const SETTINGS_IN_THE_WAY: Duration = Duration::from_secs(10);
const SETTINGS_AT_REST: Duration = Duration::from_secs(60);
/// How often it doubts all that it remembers.
const REVIEW: Duration = Duration::from_secs(300);
const ADVICE: Duration = Duration::from_secs(300);
/// How long after a start another is expected, with a supervisor on standby and the driver open.
const LINGER: Duration = Duration::from_secs(3);

enum Event {
    Changed(Change),
    /// These two come with the time at which they began.
    Probed(Result<Report, String>, Timestamp),
    Tried(AttemptId, Outcome, Timestamp),
    Standby(Option<Standby>),
    /// With how many jobs were found running here.
    ChoresDone(usize),
}

/// A start that is under way.
struct Starting {
    uuids: Vec<String>,
    share_mb: Option<u64>,
    ends_by: Option<i64>,
}

struct Runner {
    pool: Arc<Pool>,
    host: String,
    post: Post,
    desk: Desk,
    cards: Cards,
    chores: Chores,
    driver: Arc<Driver>,
    standbys: Vec<Standby>,
    /// The pool's rules, once the cards are known.
    rules: Option<Rules>,
    starting: HashMap<AttemptId, Starting>,
    events: (Sender<Event>, Receiver<Event>),
    has_mail: bool,
    has_new_tickets: bool,
    polled_at: Instant,
    started_at: Instant,
    settings_at: Instant,
    reviewed_at: Instant,
    /// After a start has failed for a reason of the host's, none is tried until then.
    rest_until: Instant,
    /// What is wrong with the settings as they are now.
    settings_fault: Option<String>,
    /// A job has been seen to suit this host, so one odd probe or setting must not make it leave.
    has_suited: bool,
    /// The last minute that it has seen to in the load history.
    recorded: Option<i64>,
    advised_at: Option<Instant>,
}

pub fn main() -> io::Result<()> {
    let Order { pool, host } = detach::take_order()?;
    let post = Post::of(&host);
    let taken = Pool::open(pool.as_path()).and_then(|pool| Ok((post.take(&pool)?, pool)));
    detach::answer(&taken.as_ref().map(drop).map_err(ToString::to_string));
    let Ok((true, pool)) = taken else { return Ok(()) };
    let now = Instant::now();
    let mut runner = Runner {
        pool: Arc::new(pool),
        desk: Desk::new(&host),
        cards: Cards::new(),
        chores: Chores::new(),
        driver: Arc::default(),
        standbys: Vec::new(),
        rules: None,
        starting: HashMap::new(),
        events: mpsc::channel(),
        has_mail: true,
        has_new_tickets: true,
        polled_at: now,
        started_at: now,
        settings_at: now,
        reviewed_at: now,
        rest_until: now,
        settings_fault: None,
        has_suited: false,
        advised_at: None,
        // Whoever started it has just probed.
        recorded: Some(Timestamp::now().minute()),
        host,
        post,
    };
    while runner.serve().map_err(io::Error::other)? && runner.comes_back().map_err(io::Error::other)? {}
    Ok(())
}

impl Runner {
    /// Works until there is nothing to do here. Returns false if the post, or the pool, is gone.
    fn serve(&mut self) -> Result<bool, Box<dyn std::error::Error + Send + Sync>> {
        let wake = self.events.0.clone();
        let ring = move |change| drop(wake.send(Event::Changed(change)));
        let alarm = Alarm::new(&self.pool, &self.post.inbox(&self.pool)?, ring)?;
        let heartbeat = Heartbeat::start(self.pool.clone(), self.post.clone())?;
        self.take(Event::Changed(Change::Anything));
        loop {
            let mut notice = Notice::blank();
            let pause = match self.round(&mut notice) {
                Ok(Some(pause)) => pause,
                Ok(None) => break,
                Err(_) if self.pool.is_removed() => return Ok(false),
                Err(error) => {
                    notice.fault = Some(error.to_string());
                    POLL
                }
            };
            if !heartbeat.tell(notice) {
                return Ok(false);
            }
            let first = self.events.1.recv_timeout(pause).ok();
            let unheard = alarm.is_none().then_some(Event::Changed(Change::Anything));
            for event in first.into_iter().chain(self.events.1.try_iter()).chain(unheard).collect::<Vec<_>>()
            {
                self.take(event);
            }
        }
        heartbeat.stop();
        Ok(true)
    }

    /// Withdraws the sign of life, then looks once more: a submit that still saw the sign has started
    /// no other runner.
    fn comes_back(&mut self) -> Result<bool> {
        if !self.post.leave(&self.pool)? {
            return Ok(true);
        }
        // The job whose crash made room for the last one may not have been settled yet.
        chores::settle_dead(&self.pool, &self.host);
        self.desk.lists[0].refresh(&self.pool);
        let view = self.view()?;
        Ok(self.has_work(&view) && self.post.take(&self.pool)?)
    }

    /// Starts what can be started. Returns how long to sleep, or `None` if it is time to leave.
    fn round(&mut self, notice: &mut Notice) -> Result<Option<Duration>> {
        let pool = self.pool.clone();
        if self.has_mail {
            self.desk.empty_inbox(&pool, &self.post)?;
            self.has_mail = false;
        }
        if self.has_new_tickets || self.polled_at.elapsed() >= POLL {
            self.desk.lists[0].catch_up(&pool, std::mem::take(&mut self.has_new_tickets));
            self.polled_at = Instant::now();
        }
        let mut has_news = self.desk.skip_doomed(&pool)?;
        let view = self.view()?;
        let (rules, host) = (self.rules(&view), pool.settings.host(&self.host));
        let mut decision = Decision::default();
        if host.enabled && self.settings_fault.is_none() && Instant::now() >= self.rest_until {
            let claimed: Vec<String> = self.starting.values().flat_map(|start| start.uuids.clone()).collect();
            decision = self.desk.decide(&pool, Outlook { view: &view, rules: &rules, claimed: &claimed })?;
        }
        let oldest = match () {
            () if !decision.starts.is_empty() => SETTINGS_AT_START,
            () if !host.enabled || self.settings_fault.is_some() => SETTINGS_IN_THE_WAY,
            () => SETTINGS_AT_REST,
        };
        if self.settings_at.elapsed() > oldest && self.reread_settings()? {
            has_news = true;
        } else {
            decision.starts.into_iter().for_each(|(key, gpus)| self.start(key, &gpus, &rules));
        }
        // A long list is read after the starts, so that a free card does not wait for it.
        has_news |= self.desk.mine().list_if_due(&pool);
        self.do_chores()?;
        if !self.has_work(&view) && self.starting.is_empty() && !self.chores.is_under_way {
            return Ok(None);
        }

        let needs_gpus = self.desk.tickets().any(|ticket| ticket.needs.gpus > 0);
        let poll =
            if decision.yields { POLL_WHILE_YIELDING } else { POLL.saturating_sub(self.polled_at.elapsed()) };
        let mut pause = self.desk.at_most(poll);
        match self.cards.next_probe(&view).filter(|_| needs_gpus) {
            Some(Duration::ZERO) => self.probe(),
            later => pause = later.map_or(pause, |later| later.min(pause)),
        }
        notice.fault =
            self.settings_fault.clone().or_else(|| (!host.enabled).then(|| host.disabled_reason()));
        notice.probe_fault = self.cards.fault.clone();
        notice.view = Some(view).filter(|_| self.cards.is_known() || !needs_gpus);
        (notice.keeps, notice.refused) = (self.desk.keeps.clone(), self.desk.refused.clone());
        Ok(Some(if has_news { Duration::ZERO } else { pause }))
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Changed(Change::Lock(name)) => {
                if !self.cards.forget_lock(&name) {
                    self.chores.settle_later();
                }
                self.desk.doubt_conditions();
            }
            Event::Changed(Change::Inbox) => self.has_mail = true,
            Event::Changed(Change::Tickets) => self.has_new_tickets = true,
            Event::Changed(Change::Anything) => {
                self.cards.forget_locks();
                (self.has_mail, self.has_new_tickets) = (true, true);
            }
            Event::ChoresDone(running) => {
                self.chores.is_under_way = false;
                if running
                    > self.cards.my_holders().map(|holder| holder.supervisor).collect::<HashSet<_>>().len()
                {
                    self.chores.settle_later();
                }
            }
            Event::Standby(standby) => self.standbys.extend(standby),
            Event::Probed(outcome, began) => {
                self.rules = self.rules.take().filter(|_| self.cards.is_known());
                // It moves slowly, and reading it takes calls.
                if self.advised_at.is_none_or(|at| at.elapsed() > ADVICE) {
                    (self.cards.advice, self.advised_at) =
                        (load_history::advice(&self.pool, &self.host), Some(Instant::now()));
                }
                let machine = outcome.as_ref().ok().map(|report| report.machine);
                self.cards.end_probe(outcome.map(|report| report.gpus), began);
                if let Some(machine) =
                    machine.filter(|_| self.recorded.replace(began.minute()) != Some(began.minute()))
                {
                    self.record(machine, began);
                }
            }
            Event::Tried(id, outcome, began) => {
                self.starting.remove(&id);
                self.take_outcome(&id, outcome, began);
            }
        }
    }

    fn take_outcome(&mut self, id: &AttemptId, outcome: Outcome, began: Timestamp) {
        self.desk.note_outcome(id, &outcome);
        match outcome {
            Outcome::Failed(_) => {
                self.rest_until = Instant::now() + Duration::from_secs(1);
                self.chores.settle_soon();
            }
            Outcome::Changed(gpus) => self.cards.correct(gpus, began),
            Outcome::Locked { .. } | Outcome::NoFreeCore => self.cards.forget_locks(),
            _ => {}
        }
    }

    /// The host, counting the starts under way as if they had their locks already.
    fn view(&mut self) -> Result<HostView> {
        let counts_cores = self.desk.tickets().any(|ticket| ticket.needs.gpus == 0);
        let mut view = self.cards.view(&self.pool, &self.host, counts_cores)?;
        for (id, Starting { uuids, share_mb, ends_by }) in &self.starting {
            let has_it = |card: &Card| card.sharers.iter().any(|sharer| sharer.job_id == id.job.as_str());
            let cards = view.cards.iter_mut().filter(|card| uuids.contains(&card.gpu.uuid) && !has_it(card));
            cards.for_each(|card| card.give_to(id.job.as_str(), &account::my_name(), *share_mb, *ends_by));
            view.free_cores = view.free_cores.saturating_sub(uuids.is_empty().into());
            // Even if its ticket was read anew.
            self.desk.lists[0].find(id).into_iter().for_each(|entry| entry.is_starting = true);
        }
        Ok(view)
    }

    fn rules(&mut self, view: &HostView) -> Rules {
        match &self.rules {
            _ if view.cards.is_empty() => self.pool.settings.select.clone(),
            Some(rules) => rules.clone(),
            None => self.rules.insert(Hints::rules_on(&self.pool, view)).clone(),
        }
    }

    /// Whether a ticket could be served here, or may be waiting for a job that runs here.
    fn has_work(&mut self, view: &HostView) -> bool {
        let (rules, is_known) = (self.rules(view), self.cards.is_known());
        let is_listed = self.pool.settings.hosts.iter().any(|host| host.name == self.host);
        let waiting = || self.desk.tickets().filter(|ticket| !ticket.held);
        let suits = waiting().any(|ticket| {
            let could_fit = || {
                !is_known
                    || ticket.needs.gpus == 0
                    || view.could_ever_fit(Criteria::new(&ticket.needs, &rules))
            };
            ticket.needs.allows_host(&self.host) && (self.has_suited || (is_listed && could_fit()))
        });
        let runs_a_job = || {
            self.cards.my_holders().next().is_some()
                || !index::attempts_on(&self.pool, &self.host).unwrap_or_default().is_empty()
        };
        let has_work = suits || (waiting().any(|ticket| !ticket.after.is_empty()) && runs_a_job());
        self.has_suited |= suits && is_known;
        has_work
    }

    fn start(&mut self, key: usize, gpus: &[Gpu], rules: &Rules) {
        let entry = &self.desk.lists[0].entries[key];
        let (id, ticket) = (entry.id.clone(), &entry.ticket);
        let ends_by = ticket.time_limit().map(|limit| (Timestamp::now() + limit).micros());
        let starting = Starting {
            uuids: gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            share_mb: ticket.needs.share_mb,
            ends_by,
        };
        let start = Start {
            attempt: id.clone(),
            gpus: gpus.into(),
            needs: Criteria::new(&ticket.needs, rules).spelled_out(),
        };
        let (standby, began, events) = (self.standbys.pop(), Timestamp::now(), self.events.0.clone());
        let more_wait = self.desk.lists[0].entries.len() > self.starting.len() + self.standbys.len() + 1;
        self.started_at = Instant::now();
        let work = move |pool: &Pool, prober: &Prober| {
            let outcome = supervisor::start(pool, prober, &start, standby);
            let _ = events.send(Event::Tried(start.attempt, outcome, began));
            Event::Standby(more_wait.then(|| Standby::new(pool, prober.host)).flatten())
        };
        if self.in_thread(work) {
            self.starting.insert(id, starting);
        }
    }

    fn probe(&mut self) {
        self.cards.is_probing = self.in_thread(|_, prober| {
            let began = Timestamp::now();
            Event::Probed(prober.probe().map_err(|error| error.to_string()), began)
        });
    }

    /// For the load history, from the locks as it remembers them.
    fn record(&mut self, machine: Option<MachineLoad>, probed_at: Timestamp) {
        let view = self.cards.view(&self.pool, &self.host, false).ok();
        let view = || Some(HostView { machine: machine.or_else(survey::machine_load), ..view? });
        load_history::record_if_due(&self.pool, &self.host, probed_at, view);
    }

    /// Returns whether they have changed.
    fn reread_settings(&mut self) -> Result<bool> {
        self.settings_at = Instant::now();
        if self.settings_fault.is_none() && !self.pool.has_other_settings() {
            return Ok(false);
        }
        (self.rules, self.standbys) = (None, Vec::new());
        self.desk.doubt_conditions();
        match Pool::open(self.pool.path()) {
            Ok(pool) => (self.pool, self.settings_fault) = (Arc::new(pool), None),
            Err(error) if self.pool.is_removed() => return Err(error),
            Err(error) => self.settings_fault = Some(error.to_string()),
        }
        Ok(true)
    }

    fn do_chores(&mut self) -> Result<()> {
        if self.started_at.elapsed() > LINGER {
            self.standbys.clear();
        }
        self.driver.close_if_unused_for(LINGER);
        if self.desk.lists[0].is_missing && self.pool.is_removed() {
            return self.pool.locks().map(drop);
        }
        if self.reviewed_at.elapsed() > REVIEW {
            (self.reviewed_at, self.rules) = (Instant::now(), None);
            self.take(Event::Changed(Change::Anything));
            self.desk.review();
            self.chores.settle_soon();
            roll::join(&self.pool, &self.host);
        }
        self.chores.watch(self.cards.my_holders());
        self.chores.audit_soon(self.desk.suspects.drain(..));
        if let Some(work) = self.chores.take_due() {
            self.chores.is_under_way =
                self.in_thread(|pool, prober| Event::ChoresDone(work(pool, prober.host)));
        }
        Ok(())
    }

    /// Returns whether the thread could be started.
    fn in_thread(&self, work: impl FnOnce(&Pool, &Prober) -> Event + Send + 'static) -> bool {
        let (pool, host, driver) = (self.pool.clone(), self.host.clone(), self.driver.clone());
        let events = self.events.0.clone();
        let run = move || {
            let prober =
                Prober { settings: &pool.settings.probe, host: &host, caller: None, driver: &driver };
            drop(events.send(work(&pool, &prober)));
        };
        std::thread::Builder::new().spawn(run).is_ok()
    }
}
