//! The runner: starts one user's waiting jobs on one host, and leaves when none could run there.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, Tickets, index};
use gpudibs_policy::{Criteria, Gpu, Hold, HostView, Rules};
use gpudibs_pool::{Hints, Pool, Result, Timestamp, account};

use super::cards::Cards;
use super::desk::{ASIDE, Desk, Outlook};
use super::presence::{Notice, Order, Post};
use super::pulse::{Alarm, Heartbeat};
use crate::probe::Prober;
use crate::protocol::{Outcome, Start};
use crate::{detach, settle, supervisor};

/// How often it looks at what other machines have written.
const POLL: Duration = Duration::from_secs(1);
const POLL_WHILE_YIELDING: Duration = Duration::from_millis(100);
/// How often it rereads the settings, and looks for jobs to settle.
const CHORES: Duration = Duration::from_secs(2);

enum Event {
    Woken,
    /// These two come with the time at which they began.
    Probed(Result<Vec<Gpu>, String>, Timestamp),
    Tried(AttemptId, Outcome, Timestamp),
    Settled,
}

struct Runner {
    pool: Arc<Pool>,
    host: String,
    post: Post,
    desk: Desk,
    cards: Cards,
    hints: Hints,
    /// The starts under way, each with its cards' UUIDs and when its time would be up.
    starting: HashMap<AttemptId, (Vec<String>, Option<i64>)>,
    events: (Sender<Event>, Receiver<Event>),
    is_settling: bool,
    chores_at: Instant,
    /// Counts through the tickets, of which one is checked against its job at each chore.
    audit: usize,
    /// After a start has failed for a reason of the host's, none is tried until then.
    rest_until: Instant,
    /// What is wrong with the settings as they are now.
    settings_fault: Option<String>,
    /// A job has been seen to suit this host, so one odd probe or setting must not make it leave.
    has_suited: std::cell::Cell<bool>,
}

pub fn main() -> io::Result<()> {
    let Order { pool, host } = detach::take_order()?;
    let post = Post::of(&host);
    let taken = Pool::open(pool.as_path()).and_then(|pool| Ok((post.take(&pool)?, pool)));
    detach::answer(&taken.as_ref().map(drop).map_err(ToString::to_string));
    let Ok((true, pool)) = taken else { return Ok(()) };

    let now = Instant::now();
    let mut runner = Runner {
        hints: Hints::load(&pool),
        pool: Arc::new(pool),
        desk: Desk::new(&host),
        cards: Cards::new(),
        starting: HashMap::new(),
        events: mpsc::channel(),
        is_settling: false,
        chores_at: now,
        audit: 0,
        rest_until: now,
        settings_fault: None,
        has_suited: false.into(),
        host,
        post,
    };
    let wake = runner.events.0.clone();
    let alarm = Alarm::new(move || wake.send(Event::Woken).is_ok());
    while runner.serve(&alarm)? && runner.comes_back().map_err(io::Error::other)? {}
    Ok(())
}

impl Runner {
    /// Works until there is nothing to do here. Returns false if the post, or the pool, is gone.
    fn serve(&mut self, alarm: &Alarm) -> io::Result<bool> {
        alarm.on_change_in(self.pool.locks().map_err(io::Error::other)?.path().into());
        alarm.on_arrival_in(self.post.inbox(&self.pool).map_err(io::Error::other)?.path().into());
        alarm.on_change_in(Tickets::mine(&self.pool).map_err(io::Error::other)?.dir.path().into());
        let heartbeat = Heartbeat::start(self.pool.clone(), self.post.clone())?;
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
            for event in first.into_iter().chain(self.events.1.try_iter()).collect::<Vec<_>>() {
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
        settle_dead(&self.pool, &self.host);
        self.desk.books[0].refresh(&self.pool);
        let view = self.cards.view(&self.pool, &self.host)?;
        Ok(self.has_work(&view) && self.post.take(&self.pool)?)
    }

    /// Starts what can be started. Returns how long to sleep, or `None` if it is time to leave.
    fn round(&mut self, notice: &mut Notice) -> Result<Option<Duration>> {
        let pool = self.pool.clone();
        self.empty_inbox()?;
        // A long list is read after the starts, so that a free card does not wait for it.
        let is_short = self.desk.mine().is_cheap();
        if is_short || self.desk.mine().has_changed(&pool) {
            self.desk.mine().refresh(&pool);
        }
        let mut has_news = self.skip_doomed()?;

        let view = self.view()?;
        let (rules, host) = (self.rules(&view), pool.settings.host(&self.host));
        let mut pause = POLL;
        if host.enabled && self.settings_fault.is_none() && Instant::now() >= self.rest_until {
            let claimed: Vec<String> = self.starting.values().flat_map(|(uuids, _)| uuids.clone()).collect();
            let decision =
                self.desk.decide(&pool, Outlook { view: &view, rules: &rules, claimed: &claimed })?;
            decision.starts.into_iter().for_each(|(key, gpus)| self.start(key, &gpus, &rules));
            pause = if decision.yields { POLL_WHILE_YIELDING } else { POLL };
        }

        has_news |= !is_short && self.desk.mine().refresh_if_due(&pool);
        if Instant::now() >= self.chores_at {
            self.do_chores()?;
        }
        if !self.has_work(&view) && self.starting.is_empty() && !self.is_settling {
            return Ok(None);
        }
        let now = Timestamp::now();
        let tickets = || self.desk.books[0].entries.iter().map(|entry| &entry.ticket);
        pause = tickets()
            .filter_map(|ticket| ticket.not_before)
            .filter(|&time| time > now)
            .map(|time| time.since(now))
            .fold(pause, Duration::min);
        match self.cards.next_probe(&view).filter(|_| tickets().any(|ticket| ticket.needs.gpus > 0)) {
            Some(Duration::ZERO) => self.probe(),
            later => pause = later.map_or(pause, |later| later.min(pause)),
        }
        notice.fault =
            self.settings_fault.clone().or_else(|| (!host.enabled).then(|| host.disabled_reason()));
        notice.probe_fault = self.cards.fault.clone();
        notice.view = Some(view).filter(|_| {
            self.cards.is_known()
                || !self.desk.books[0].entries.iter().any(|entry| entry.ticket.needs.gpus > 0)
        });
        (notice.keeps, notice.refused) = (self.desk.keeps.clone(), self.desk.refused.clone());
        Ok(Some(if has_news { Duration::ZERO } else { pause }))
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Woken => {}
            Event::Settled => self.is_settling = false,
            Event::Probed(outcome, began) => self.cards.end_probe(outcome, began),
            Event::Tried(id, outcome, began) => {
                self.starting.remove(&id);
                match outcome {
                    Outcome::Started { .. } | Outcome::Claimed | Outcome::Withheld => {
                        return self.desk.set_aside(&id, None);
                    }
                    Outcome::Failed(why) => {
                        self.rest_until = Instant::now() + POLL;
                        return self.desk.set_aside(&id, Some(format!("could not start it: {why}")));
                    }
                    Outcome::Changed(view) => self.cards.correct(view, began),
                    Outcome::Locked { .. } | Outcome::NoFreeCore | Outcome::OverLimit(_) => {}
                }
                self.desk.mine().find(&id).into_iter().for_each(|entry| entry.aside_until = None);
            }
        }
    }

    /// The host, counting the starts under way as if they had their locks already.
    fn view(&mut self) -> Result<HostView> {
        let mut view = self.cards.view(&self.pool, &self.host)?;
        for (id, (uuids, ends_by)) in &self.starting {
            let hold = Hold::Job { job_id: id.job.to_string(), user: account::my_name(), ends_by: *ends_by };
            view.cards
                .iter_mut()
                .filter(|card| uuids.contains(&card.gpu.uuid))
                .for_each(|card| card.hold = Some(hold.clone()));
            view.free_cores = view.free_cores.saturating_sub(uuids.is_empty().into());
            // However long its probe takes, and even if its ticket was read anew.
            self.desk.books[0]
                .find(id)
                .into_iter()
                .for_each(|entry| entry.aside_until = Some(Instant::now() + ASIDE));
        }
        Ok(view)
    }

    fn rules(&self, view: &HostView) -> Rules {
        self.hints.rules_with(&self.pool.settings, view)
    }

    /// Whether a ticket could be served here, or may be waiting for a job that runs here.
    fn has_work(&self, view: &HostView) -> bool {
        let (rules, mut tickets) = (
            self.rules(view),
            self.desk.books[0].entries.iter().map(|entry| &entry.ticket).filter(|ticket| !ticket.held),
        );
        let is_listed = self.pool.settings.hosts.iter().any(|host| host.name == self.host);
        let runs_a_job = std::cell::LazyCell::new(|| {
            !index::attempts_on(&self.pool, &self.host).unwrap_or_default().is_empty()
        });
        tickets.any(|ticket| {
            let could_fit = !self.cards.is_known()
                || view.could_ever_fit(Criteria { needs: &ticket.needs, rules: &rules });
            let suits =
                ticket.needs.allows_host(&self.host) && ((is_listed && could_fit) || self.has_suited.get());
            self.has_suited.set(self.has_suited.get() || (suits && self.cards.is_known()));
            suits || (!ticket.after.is_empty() && *runs_a_job)
        })
    }

    fn empty_inbox(&mut self) -> Result<()> {
        let inbox = self.post.inbox(&self.pool)?;
        for name in inbox.names()? {
            // Removed first, so that a second hand-over of this id is not lost with it.
            inbox.remove(&name)?;
            if let Some(id) = AttemptId::parse(&name) {
                let _ = settle::audit_ticket(&self.pool, &id);
                self.desk.books[0].load(&Tickets::mine(&self.pool)?, &id);
            }
        }
        Ok(())
    }

    /// Ends the jobs whose dependencies can no longer be met. Returns whether there were any.
    fn skip_doomed(&mut self) -> Result<bool> {
        let mut skipped = false;
        for (id, end) in self.desk.books[0].check_conditions(&self.pool)? {
            if Attempt::open_mine(&self.pool, &id)
                .and_then(|attempt| settle::forestall(&self.pool, &attempt, end))
                .is_ok_and(|run| run.is_none())
            {
                self.desk.mine().entries.retain(|entry| entry.id != id);
                skipped = true;
            }
        }
        Ok(skipped)
    }

    fn start(&mut self, key: usize, gpus: &[Gpu], rules: &Rules) {
        let entry = &self.desk.books[0].entries[key];
        let (id, ticket) = (entry.id.clone(), &entry.ticket);
        let ends_by = ticket.time_limit().map(|limit| (Timestamp::now() + limit).micros());
        let start = Start {
            attempt: id.clone(),
            gpus: gpus.iter().map(|gpu| (gpu.uuid.clone(), gpu.index)).collect(),
            needs: Criteria { needs: &ticket.needs, rules }.spelled_out(),
        };
        let (attempt, began) = (id.clone(), Timestamp::now());
        if self
            .in_thread(move |pool, host| Event::Tried(attempt, supervisor::start(pool, host, start), began))
        {
            self.starting.insert(id, (gpus.iter().map(|gpu| gpu.uuid.clone()).collect(), ends_by));
        }
    }

    fn probe(&mut self) {
        self.cards.is_probing = self.in_thread(|pool, host| {
            let began = Timestamp::now();
            let report = Prober { settings: &pool.settings.probe, host, caller: None }.probe();
            Event::Probed(report.map(|report| report.gpus).map_err(|error| error.to_string()), began)
        });
    }

    fn do_chores(&mut self) -> Result<()> {
        self.chores_at = Instant::now() + CHORES;
        match Pool::open(self.pool.path()) {
            Ok(pool) => {
                (self.hints, self.pool, self.settings_fault) = (Hints::load(&pool), Arc::new(pool), None)
            }
            Err(error) if self.pool.is_removed() => return Err(error),
            Err(error) => self.settings_fault = Some(error.to_string()),
        }
        // Those set aside are the likeliest to be stale.
        let entries = &self.desk.books[0].entries;
        self.desk.refused.retain(|(id, _)| entries.iter().any(|entry| entry.id == *id));
        self.audit += 1;
        let aside: Vec<_> = entries.iter().filter(|entry| entry.aside_until.is_some()).collect();
        let audited = [
            aside.get(self.audit % aside.len().max(1)).copied(),
            entries.get(self.audit % entries.len().max(1)),
        ];
        let audited: Vec<AttemptId> = audited.into_iter().flatten().map(|entry| entry.id.clone()).collect();
        // Ending a job that has lost its supervisor takes a whole grace period.
        self.is_settling = self.is_settling
            || self.in_thread(move |pool, host| {
                settle_dead(pool, host);
                audited.iter().for_each(|id| drop(settle::audit_ticket(pool, id)));
                Event::Settled
            });
        Ok(())
    }

    /// Returns whether the thread could be started.
    fn in_thread(&self, work: impl FnOnce(&Pool, &str) -> Event + Send + 'static) -> bool {
        let (pool, host, events) = (self.pool.clone(), self.host.clone(), self.events.0.clone());
        std::thread::Builder::new().spawn(move || drop(events.send(work(&pool, &host)))).is_ok()
    }
}

fn settle_dead(pool: &Pool, host: &str) {
    for id in index::attempts_on(pool, host).unwrap_or_default() {
        let _ = Attempt::open_mine(pool, &id).and_then(|attempt| settle::settle(pool, &attempt));
    }
}
