//! The runner's own machine. inotify tells of its locks, and all that may take long is done in a thread.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, Ticket, index};
use gpudibs_locks::{LockName, Promise};
use gpudibs_policy::{Card, Criteria, HostView, Needs, ProbeReport, YieldRequest};
use gpudibs_pool::{OrLog, Pool, Timestamp, account, load_history};
use gpudibs_protocol::{Start, StartOutcome};
use gpudibs_queue::{
    HostLook, HostScheduler, HostSockets, RunnerError, RunnerHost, RunnerSlot, TicketNews, Wakeup,
};

use super::cards::Cards;
use super::lead::Lead;
use super::maintenance::{self, Maintenance, Supervisors};
use super::resources::MachineResources;
use super::watcher::{self, LocalChange, Watcher};
use crate::load_recorder::LoadRecorder;
use crate::probe::{Driver, ProbeError, Prober};
use crate::supervisor::{self, Standby, StandbySource};
use crate::{preempt, survey};

/// How often the advice from the load history is read. It moves slowly, and reading it takes calls.
const ADVICE: Duration = Duration::from_secs(300);
/// How long after a start another is expected, with a supervisor on standby and the driver open.
const LINGER: Duration = Duration::from_secs(3);
const RELEASING: Duration = Duration::from_millis(200);
const WATCH: Duration = Duration::from_secs(1);
const BACKOFF: Duration = Duration::from_secs(1);

enum Event {
    Changed(LocalChange),
    Probed { outcome: Result<ProbeReport, ProbeError>, began: Timestamp },
    Tried { attempt: AttemptId, outcome: StartOutcome, began: Timestamp },
    Standby(Option<Standby>),
    MaintenanceDone(Supervisors),
}

/// A start that is under way.
struct Starting {
    uuids: Vec<String>,
    needs: Needs,
    ends_by: Option<i64>,
    /// How many changes to the locks of its cards have been heard of, and not read.
    changes: usize,
}

pub struct LocalHost {
    pool: Arc<Pool>,
    name: String,
    cards: Cards,
    resources: MachineResources,
    maintenance: Maintenance,
    driver: Arc<Driver>,
    standbys: Vec<Standby>,
    standby_source: Arc<StandbySource>,
    starting: HashMap<AttemptId, Starting>,
    sender: Sender<Event>,
    events: Receiver<Event>,
    /// `None` where inotify cannot be had. Everything is then read in each round.
    watcher: Option<Watcher>,
    started_at: Instant,
    backoff_until: Instant,
    lead: Lead,
    recorder: LoadRecorder,
    /// Whether the last look has found a card to give.
    has_card_to_give: bool,
    /// Whether one of the user's jobs waits for pre-emptible jobs to give way here.
    has_asked: bool,
    locks_have_changed: bool,
    /// The token of a job that has just released a card, and may have more.
    releasing: Option<String>,
    advised_at: Option<Instant>,
}

impl RunnerHost for LocalHost {
    fn begin(&mut self, slot: &RunnerSlot) -> Result<(), RunnerError> {
        let sender = self.sender.clone();
        // Sending fails only once the runner has gone.
        let notify = move |change| drop(sender.send(Event::Changed(change)));
        self.lead.is_listening =
            self.lead.is_listening || watcher::listen_for_calls(&self.lead.sockets, notify.clone());
        self.watcher = Watcher::new(&self.pool, &slot.inbox(&self.pool)?, notify)?;
        self.cards.forget_locks();
        self.resources.forget();
        Ok(())
    }

    fn use_settings(&mut self, pool: Arc<Pool>) -> Result<(), RunnerError> {
        // The standby supervisors have read the old settings.
        self.dismiss_standbys();
        self.cards.forget_locks();
        self.pool = pool;
        Ok(())
    }

    fn look(
        &mut self,
        scheduler: &mut HostScheduler,
        news: TicketNews,
    ) -> Result<Option<HostLook>, RunnerError> {
        let wants_cores = scheduler.tickets().any(|ticket| ticket.needs.gpus == 0);
        let probes = self.cards.is_known() && scheduler.needs_gpus();
        self.lead.set_able(probes);
        // The lead counts no cores for others, and a reservation or a request is for its own runner to act on.
        let follows = self.lead.is_followed()
            && probes
            && news == TicketNews::Nothing
            && !wants_cores
            && scheduler.reserved_for.is_none()
            && !scheduler.is_gathering()
            && !self.has_asked;
        if !self.lead.takes_look(follows) {
            return Ok(None);
        }
        if std::mem::take(&mut self.locks_have_changed) {
            // A job has ended, perhaps, and its end was written before its lock went.
            scheduler.mark_conditions_stale();
        }
        let view = self.view(scheduler, wants_cores)?;
        self.has_asked = self.resources.has_own_request();
        let rules = &self.pool.settings.select;
        let has_other_card = || {
            HostView {
                cards: view.cards.iter().filter(|card| !card.just_released).cloned().collect(),
                ..HostView::default()
            }
            .has_card_to_give(rules)
        };
        self.has_card_to_give = view.has_card_to_give(rules);
        Ok(Some(HostLook {
            is_lead: self.lead.is_mine(),
            is_left_to_lead: follows && self.has_card_to_give && !has_other_card(),
            view,
            knows_cards: self.cards.is_known(),
            probe_fault: self.cards.fault.clone(),
            claimed: self
                .starting
                .values()
                .filter(|start| !start.needs.preemptible)
                .flat_map(|start| start.uuids.clone())
                .collect(),
            is_backing_off: Instant::now() < self.backoff_until,
        }))
    }

    fn call(&self, user: &str) {
        self.lead.sockets.call(user);
    }

    fn ask_to_yield(&mut self, request: YieldRequest) -> Result<(), RunnerError> {
        (self.has_asked, self.started_at) = (true, Instant::now());
        self.resources.forget();
        if !preempt::ask(&self.pool, &request)? {
            self.cards.forget_locks();
        } else if self.standbys.is_empty() {
            self.in_thread(|pool, prober| Event::Standby(Standby::new(pool, prober.host)));
        }
        Ok(())
    }

    fn start(&mut self, scheduler: &mut HostScheduler, start: Start, ticket: &Ticket) {
        let starting = Starting {
            uuids: start.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            needs: start.needs.clone(),
            ends_by: ticket.time_limit().map(|limit| (Timestamp::now() + limit).micros()),
            changes: 0,
        };
        let (id, standby, began, sender) =
            (start.attempt.clone(), self.standbys.pop(), Timestamp::now(), self.sender.clone());
        let more_wait = scheduler.mine().entries.len() > self.starting.len() + self.standbys.len() + 1;
        let standby_source = self.standby_source.clone();
        self.started_at = Instant::now();
        let work = move |pool: &Pool, prober: &Prober| {
            let outcome = supervisor::start(pool, prober, &start, standby);
            // Sending fails only once the runner has gone.
            let _ = sender.send(Event::Tried { attempt: start.attempt, outcome, began });
            Event::Standby(more_wait.then(|| standby_source.next(pool, prober.host)).flatten())
        };
        if self.in_thread(work) {
            self.starting.insert(id, starting);
        }
    }

    fn maintain(&mut self, scheduler: &mut HostScheduler, view: &HostView) -> Duration {
        if self.started_at.elapsed() > LINGER {
            self.dismiss_standbys();
        }
        self.driver.close_if_unused_for(LINGER);
        self.maintenance.watch(self.cards.my_locks());
        self.maintenance.audit_soon(scheduler.suspects.drain(..));
        if let Some(work) = self.maintenance.take_due() {
            self.maintenance.is_under_way =
                self.in_thread(|pool, prober| Event::MaintenanceDone(work(pool, prober.host)));
        }
        let next_probe = self.cards.next_probe(view).filter(|_| scheduler.needs_gpus());
        if next_probe.is_none() && !self.cards.is_probing {
            self.recorder.pause();
        }
        let until_probe = match next_probe {
            Some(Duration::ZERO) => {
                self.cards.is_probing = self.in_thread(|_, prober| Event::Probed {
                    began: Timestamp::now(),
                    outcome: prober.probe(),
                });
                Duration::MAX
            }
            later => later.unwrap_or(Duration::MAX),
        };
        // No event tells of a job that has died, which the lead looks out for.
        until_probe.min(if self.lead.is_idle_follower() && !self.has_card_to_give {
            Duration::MAX
        } else {
            WATCH
        })
    }

    fn review(&mut self) {
        self.resources.forget();
        self.cards.forget_locks();
        self.maintenance.settle_soon();
    }

    fn is_busy(&self) -> bool {
        !self.starting.is_empty() || self.maintenance.is_under_way
    }

    fn runs_a_job(&self) -> bool {
        self.cards.my_locks().next().is_some()
            || !index::attempts_on(&self.pool, &self.name).unwrap_or_default().is_empty()
    }

    fn wait(&mut self, scheduler: &mut HostScheduler, longest: Duration) -> Wakeup {
        let first = self.events.recv_timeout(longest).ok();
        let unwatched = self.watcher.is_none().then_some(Event::Changed(LocalChange::Anything));
        let mut wakeup = Wakeup::default();
        for event in Vec::from_iter(first.into_iter().chain(self.events.try_iter()).chain(unwatched)) {
            self.handle(event, scheduler, &mut wakeup);
        }
        // A job releases its cards one by one, and a plan for only some of them would be wasted.
        while let Some(token) = self.releasing.take().filter(|token| self.cards.has_lock_with(token))
            && let Ok(event) = self.events.recv_timeout(RELEASING)
        {
            self.releasing = Some(token);
            self.handle(event, scheduler, &mut wakeup);
        }
        wakeup
    }

    fn wind_up(&mut self) {
        // The job whose crash made room for the last one may not have been settled yet.
        maintenance::settle_dead(&self.pool, &self.name, &HashSet::new());
        self.lead.set_able(false);
        self.cards.forget_locks();
    }
}

impl LocalHost {
    pub fn new(pool: Arc<Pool>, name: String) -> gpudibs_pool::Result<LocalHost> {
        let (sender, events) = mpsc::channel();
        Ok(LocalHost {
            lead: Lead::new(HostSockets::of(&pool, &name)?),
            recorder: LoadRecorder::new(pool.clone(), &name),
            pool,
            name,
            cards: Cards::new(),
            resources: MachineResources::default(),
            maintenance: Maintenance::new(),
            driver: Arc::default(),
            standbys: Vec::new(),
            standby_source: Arc::default(),
            starting: HashMap::new(),
            sender,
            events,
            watcher: None,
            started_at: Instant::now(),
            backoff_until: Instant::now(),
            has_card_to_give: true,
            has_asked: false,
            locks_have_changed: false,
            releasing: None,
            advised_at: None,
        })
    }

    /// The host with its locks and promises, and with the starts that are under way.
    fn view(&mut self, scheduler: &mut HostScheduler, wants_cores: bool) -> gpudibs_pool::Result<HostView> {
        // Whether a pre-emptible job without a GPU is in another user's way depends on the free cores too.
        let has_cores_to_give = |job: &Promise| job.yielding.is_some() && job.gpu_uuids.is_empty();
        let counts_cores = wants_cores || self.resources.read(&self.pool)?.jobs.iter().any(has_cores_to_give);
        let mut view = self.cards.view(&self.pool, &self.name, counts_cores)?;

        let rules = &self.pool.settings.select;
        let may_start =
            wants_cores || view.cards.iter().any(|card| card.hold.is_none() || card.is_preemptible);
        let wanted_mb = may_start.then(|| {
            let each =
                scheduler.tickets().map(|ticket| Criteria::new(&ticket.needs, rules).amount().memory_mb);
            Vec::from_iter(BTreeSet::from_iter(each.filter(|&mb| mb > 0)))
        });
        self.resources.mark(&self.pool, &mut view, wanted_mb.as_deref())?;

        for (id, Starting { uuids, needs, ends_by, .. }) in &self.starting {
            let job_id = id.job.as_str();
            view.take_request(job_id);
            let has_it = |card: &Card| card.sharers.iter().any(|sharer| sharer.job_id == job_id);
            let cards = view.cards.iter_mut().filter(|card| uuids.contains(&card.gpu.uuid) && !has_it(card));
            cards.for_each(|card| card.give_to(job_id, &account::my_name(), needs.share_mb, *ends_by));
            view.free_cores = view.free_cores.saturating_sub(uuids.is_empty().into());
            if let Some(resources) =
                view.resources.as_mut().filter(|_| !self.resources.has_promise_to(job_id))
            {
                resources.promise(Criteria::new(needs, rules).amount());
            }
            // `is_starting` is set in each round, since the ticket may have been read anew.
            scheduler.mine().find(id).into_iter().for_each(|entry| entry.is_starting = true);
        }
        Ok(view)
    }

    fn handle(&mut self, event: Event, scheduler: &mut HostScheduler, wakeup: &mut Wakeup) {
        match event {
            Event::Changed(LocalChange::Released(name)) if self.cards.has_card(&name) => {
                self.lead.note_change();
                self.locks_have_changed = true;
                // A start that is under way no longer tells what lock the card has.
                self.starting_on(&name).for_each(|start| start.changes = usize::MAX);
                self.releasing = self.cards.note_release(&name);
                self.resources.forget_memory();
            }
            Event::Changed(LocalChange::Lock(name))
                if self
                    .starting_on(&name)
                    .map(|start| start.changes = start.changes.saturating_add(1))
                    .count()
                    > 0 => {}
            Event::Changed(LocalChange::Lock(name) | LocalChange::Released(name)) => {
                if self.cards.has_card(&name) {
                    self.lead.note_change();
                } else if name.gpu_uuid().is_none() || !self.cards.is_known() {
                    self.maintenance.settle_later();
                } else {
                    return;
                }
                self.cards.forget_lock(&name);
                self.locks_have_changed = true;
            }
            Event::Changed(LocalChange::Promises) => self.resources.forget(),
            Event::Changed(LocalChange::Urgent) => wakeup.is_urgent = true,
            Event::Changed(LocalChange::Called) => wakeup.is_called = true,
            Event::Changed(LocalChange::Inbox) => wakeup.inbox = true,
            Event::Changed(LocalChange::Tickets) => wakeup.tickets = true,
            Event::Changed(LocalChange::Anything) => {
                self.cards.forget_locks();
                self.resources.forget();
                wakeup.add(Wakeup::ALL);
            }
            Event::MaintenanceDone(running) => self.maintenance.finish(running),
            Event::Standby(standby) => self.standbys.extend(standby),
            Event::Probed { outcome, began } => self.take_probe(outcome, began),
            Event::Tried { attempt, outcome, began } => {
                if let Some(start) = self.starting.remove(&attempt) {
                    self.note_locks(&start, &outcome);
                }
                scheduler.note_outcome(&attempt, &outcome);
                self.take_outcome(outcome, began);
            }
        }
    }

    /// Ends the standby supervisors and their fork server, so that the next supervisor opens the pool anew.
    fn dismiss_standbys(&mut self) {
        (self.standbys, self.standby_source) = Default::default();
    }

    fn starting_on(&mut self, card: &LockName) -> impl Iterator<Item = &mut Starting> {
        self.starting
            .values_mut()
            .filter(|start| start.uuids.iter().any(|uuid| card.gpu_uuid() == Some(uuid)))
    }

    /// The locks of a start's cards are not read while it is under way. If all that has happened to them is that it has
    /// taken them, they need not be read now.
    fn note_locks(&mut self, start: &Starting, outcome: &StartOutcome) {
        for name in start.uuids.iter().filter_map(|uuid| LockName::gpu(uuid)) {
            match outcome {
                StartOutcome::Started { lock: Some(lock), .. } if start.changes <= start.uuids.len() => {
                    self.cards.note_lock(&name, (**lock).clone())
                }
                _ => self.cards.forget_lock(&name),
            }
        }
    }

    fn take_probe(&mut self, outcome: Result<ProbeReport, ProbeError>, began: Timestamp) {
        if (self.has_card_to_give || !self.cards.is_known())
            && self.advised_at.is_none_or(|at| at.elapsed() > ADVICE)
        {
            self.cards.advice = load_history::advice(&self.pool, &self.name);
            self.advised_at = Some(Instant::now());
        }
        let machine = outcome.as_ref().or_log("probe the GPUs").map(|report| report.machine);
        self.cards.end_probe(outcome.map(|report| report.gpus), began);
        if let Some(machine) = machine {
            self.recorder.add(began, || {
                let view = self.cards.view(&self.pool, &self.name, false).ok()?;
                Some(HostView { machine: machine.or_else(survey::machine_load), ..view })
            });
        }
    }

    /// Notes what a start has shown of the host.
    fn take_outcome(&mut self, outcome: StartOutcome, began: Timestamp) {
        match outcome {
            StartOutcome::Failed(_) => {
                self.dismiss_standbys();
                self.backoff_until = Instant::now() + BACKOFF;
                self.maintenance.settle_soon();
            }
            StartOutcome::Changed(gpus) => self.cards.correct(gpus, began),
            StartOutcome::Locked { uuid, hold } if hold == crate::survey::hold_of_another_pool() => {
                self.cards.in_other_pools.push(uuid)
            }
            StartOutcome::Locked { .. } | StartOutcome::NoFreeCore | StartOutcome::Lacks(_) => {
                self.cards.forget_locks();
                self.resources.forget();
            }
            _ => {}
        }
    }

    /// Returns whether the thread could be started.
    fn in_thread(&self, work: impl FnOnce(&Pool, &Prober) -> Event + Send + 'static) -> bool {
        let (pool, host, driver, sender) =
            (self.pool.clone(), self.name.clone(), self.driver.clone(), self.sender.clone());
        let run = move || {
            let prober =
                Prober { settings: &pool.settings.probe, host: &host, caller: None, driver: &driver };
            // Sending fails only once the runner has gone.
            let _ = sender.send(work(&pool, &prober));
        };
        std::thread::Builder::new().spawn(run).or_log("start a thread").is_some()
    }
}
