//! The runner of a host that cannot see tickets. It lives on the submitting machine, takes its turns from the
//! same [`Desk`] as any other, and stays until all that it runs there has come back.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpudibs_jobs::{AttemptId, index};
use gpudibs_policy::{Criteria, HostView};
use gpudibs_pool::{Hints, Host, Pool, Timestamp, WithPath, account};
use gpudibs_remote::protocol::{Outcome, Start};
use gpudibs_remote::queue::presence::{self, Notice, Post};
use gpudibs_remote::queue::{Desk, Heartbeat, Outlook};
use gpudibs_remote::settle;

use super::Proxy;
use super::watch::{Fate, Flight, News};
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::ssh::Trouble;

/// Between two looks at the host: after news, and at rest.
const SOONEST: Duration = Duration::from_millis(25);
const LATEST: Duration = Duration::from_millis(800);
/// Between two probes while jobs wait, and for the load history alone.
const PROBE_WAITING: Duration = Duration::from_secs(5);
const PROBE_RUNNING: Duration = Duration::from_secs(60);
const SETTINGS: Duration = Duration::from_secs(5);
const LONGEST_RESPITE: Duration = Duration::from_secs(30);
/// Each takes two of a connection's ten sessions.
const MOST_COLLECTORS: usize = 3;

/// Puts the ids into the hand of the host's runner, and starts one unless it has one, here or elsewhere.
pub fn hand_over(context: &Context, host: &Host, attempts: &[AttemptId]) -> Result<(), Trouble> {
    let (pool, helper) = (&context.pool, helper_name(context).map_err(|failure| Trouble::from(&failure))?);
    let is_elsewhere = || {
        let runners = presence::runners(pool, &account::my_name(), Some(&host.name));
        runners.iter().any(|runner| runner.helper == helper && runner.is_live())
    };
    if !Post::new(&host.name, &helper).deliver(pool, attempts)? && !is_elsewhere() {
        context.start_service("runner", [&host.name]).with_path("start a runner for", pool.path())?;
    }
    Ok(())
}

fn helper_name(context: &Context) -> Result<String> {
    Ok(context.helper()?.file_name().unwrap_or_default().to_string_lossy().into())
}

pub fn run(pool: &Path, host: &str) -> Result<()> {
    let mut context = Context::open(pool, false)?;
    let post = Post::new(host, &helper_name(&context)?);
    if !post.take(&context.pool)? {
        return Ok(());
    }
    while Runner::new(&context, host, &post)?.serve()? == Parting::OtherSettings {
        context = Context::open(pool, false).unwrap_or(context);
    }
    Ok(())
}

#[derive(PartialEq)]
enum Parting {
    Gone,
    OtherSettings,
}

struct Runner<'a> {
    proxy: Proxy<'a>,
    pool: &'a Pool,
    post: &'a Post,
    desk: Desk,
    flights: Vec<Flight>,
    listed_at: Option<Instant>,
    collectors: HashMap<AttemptId, JoinHandle<bool>>,
    /// Those whose results did not arrive: how often, and when last.
    setbacks: HashMap<AttemptId, (u32, Instant)>,
    /// With when it was probed, and when its locks had last changed.
    view: Option<(Result<HostView, String>, Instant, Timestamp)>,
    pause: Duration,
}

impl<'a> Runner<'a> {
    fn new(context: &'a Context, host: &str, post: &'a Post) -> Result<Runner<'a>> {
        let proxy = Proxy::new(context, &context.pool.settings.host(host));
        Ok(Runner {
            proxy: proxy.map_err(|trouble| Failure::failed(trouble.to_string()))?,
            pool: &context.pool,
            post,
            desk: Desk::new(host),
            flights: Vec::new(),
            listed_at: None,
            collectors: HashMap::new(),
            setbacks: HashMap::new(),
            view: None,
            pause: SOONEST,
        })
    }

    fn serve(&mut self) -> Result<Parting> {
        let pool = Arc::new(Pool::open(self.pool.path())?);
        let post = self.post;
        let beat =
            || Heartbeat::start(pool.clone(), post.clone()).with_path("start a runner for", pool.path());
        let (mut heartbeat, mut settings_at, mut respite) = (beat()?, Instant::now(), SOONEST);
        while !self.pool.is_removed() {
            let mut notice = Notice::blank();
            let has_news = self.read_files().unwrap_or(false);
            if !self.has_work() {
                heartbeat.stop();
                // As any runner, it withdraws its sign of life and then looks once more.
                if self.post.leave(self.pool)? && !(self.looks_again() && self.post.take(self.pool)?) {
                    return Ok(Parting::Gone);
                }
                heartbeat = beat()?;
                thread::sleep(self.pause);
                continue;
            }
            let outcome = self.round(&mut notice);
            let has_news = has_news || matches!(outcome, Ok(true));
            self.pause = if has_news { SOONEST } else { (self.pause * 3 / 2).min(LATEST) };
            respite = if outcome.is_ok() { SOONEST } else { (respite * 4).min(LONGEST_RESPITE) };
            if let Err(trouble) = &outcome {
                (notice.fault, self.view) = (Some(trouble.to_string()), None);
            }
            if !heartbeat.tell(notice) {
                return Ok(Parting::Gone);
            } else if let Err(Trouble::LoginRefused(_)) = outcome {
                // The key may have gone with its user's login. Their next command has it again.
                break;
            } else if settings_at.elapsed() > SETTINGS && self.collectors.is_empty() {
                if self.pool.has_other_settings() && Pool::open(self.pool.path()).is_ok() {
                    heartbeat.stop();
                    return Ok(Parting::OtherSettings);
                }
                settings_at = Instant::now();
            }
            self.rest(respite);
        }
        heartbeat.stop();
        Ok(self.post.leave(self.pool).map(|_| Parting::Gone)?)
    }

    /// A host that has let us down is left in peace for a while, unless a command has got through to it.
    fn rest(&mut self, respite: Duration) {
        let began = Instant::now();
        thread::sleep(self.desk.at_most(self.pause));
        while began.elapsed() < respite && !self.read_files().unwrap_or(false) && self.has_work() {
            thread::sleep(LATEST.min(respite));
        }
    }

    /// Returns whether anything is new.
    fn read_files(&mut self) -> gpudibs_pool::Result<bool> {
        let pool = self.pool;
        let mut has_news = self.desk.empty_inbox(pool, self.post)?;
        for (id, collector) in self.collectors.extract_if(|_, collector| collector.is_finished()) {
            if !collector.join().unwrap_or(false) {
                let count = self.setbacks.get(&id).map_or(0, |(count, _)| *count);
                self.setbacks.insert(id, (count + 1, Instant::now()));
            }
            has_news = true;
        }
        self.desk.mine().catch_up(pool, has_news);
        has_news |= self.desk.mine().list_if_due(pool);
        if has_news || self.listed_at.is_none_or(|at| at.elapsed() > index::HEARTBEAT) {
            self.desk.doubt_conditions();
            self.list_flights()?;
        }
        self.desk.suspects.drain(..).for_each(|id| drop(settle::audit_ticket(pool, &id)));
        Ok(self.desk.skip_doomed(pool)? || has_news)
    }

    fn list_flights(&mut self) -> gpudibs_pool::Result<()> {
        let mut ids = HashSet::<AttemptId>::from_iter(index::attempts_on(self.pool, &self.proxy.host.name)?);
        self.setbacks.retain(|id, _| ids.contains(id));
        self.flights.retain(|flight| {
            ids.remove(&flight.attempt.id) && flight.attempt.end().is_ok_and(|end| end.is_none())
        });
        self.flights.extend(ids.iter().filter_map(|id| self.proxy.flight(id).ok()?));
        self.listed_at = Some(Instant::now());
        Ok(())
    }

    fn looks_again(&mut self) -> bool {
        self.desk.mine().refresh(self.pool);
        self.list_flights().is_ok() && self.has_work()
    }

    fn has_work(&self) -> bool {
        let (host, view) = (&self.proxy.host, self.view.as_ref().and_then(|(view, ..)| view.as_ref().ok()));
        let rules = view.map(|view| Hints::rules_on(self.pool, view));
        let could_fit = |needs| {
            view.zip(rules.as_ref())
                .is_none_or(|(view, rules)| view.could_ever_fit(Criteria::new(needs, rules)))
        };
        let mut waiting = self.desk.tickets().filter(|ticket| !ticket.held).map(|ticket| &ticket.needs);
        let suits = waiting.any(|needs| host.takes(needs) && (needs.gpus == 0 || could_fit(needs)));
        !self.collectors.is_empty() || (!host.shared && ((suits && host.enabled) || !self.flights.is_empty()))
    }

    /// Returns whether anything has happened.
    fn round(&mut self, notice: &mut Notice) -> Result<bool, Trouble> {
        let (news, locks_changed_at) = self.proxy.watch(&mut self.flights)?;
        let mut has_news = false;
        for (at, news) in news.into_iter().enumerate() {
            has_news |= matches!(news, News::Told | News::Output);
            if let News::Over(fate) = news {
                has_news |= self.collect(self.flights[at].attempt.id.clone(), fate);
            }
        }
        let (host, now) = (self.proxy.host.clone(), Timestamp::now());
        notice.fault = (!host.enabled).then(|| host.disabled_reason());
        let is_wanted = host.enabled
            && self.desk.lists[0]
                .entries
                .iter()
                .any(|entry| entry.is_ready(now) && host.takes(&entry.ticket.needs));
        let is_fresh = |(_, at, locks): &(_, Instant, Timestamp)| match is_wanted {
            true => at.elapsed() < PROBE_WAITING && *locks == locks_changed_at,
            false => at.elapsed() < PROBE_RUNNING,
        };
        let is_waited_for = self.desk.tickets().any(|ticket| host.takes(&ticket.needs));
        if self.view.as_ref().map_or(is_waited_for, |view| !is_fresh(view)) {
            self.view = Some((self.probe()?, Instant::now(), locks_changed_at));
        } else if self.view.is_none() {
            // Whoever started the job has just probed.
            self.view = Some((Err("being probed".into()), Instant::now(), Timestamp::default()));
        }
        let seen = self.view.as_ref().map(|(view, ..)| view.clone());
        notice.probe_fault = seen.clone().and_then(Result::err);
        let mut view = seen.and_then(Result::ok).unwrap_or_default();
        if self.desk.tickets().any(|ticket| ticket.needs.gpus == 0) {
            view.free_cores = self.proxy.survey(false, false)?.free_cores;
        }
        has_news |= host.enabled && self.start_what_is_due(&view)?;
        (notice.view, notice.keeps, notice.refused) =
            (Some(view), self.desk.keeps.clone(), self.desk.refused.clone());
        Ok(has_news)
    }

    /// A probe that fails still leaves the host to jobs without GPUs.
    fn probe(&mut self) -> Result<Result<HostView, String>, Trouble> {
        match self.proxy.survey(true, false) {
            Err(Trouble::Fault(why)) => Ok(Err(why)),
            other => other.map(Ok),
        }
    }

    /// Returns whether another look is due soon.
    fn start_what_is_due(&mut self, view: &HostView) -> Result<bool, Trouble> {
        let rules = Hints::rules_on(self.pool, view);
        let decision = self.desk.decide(self.pool, Outlook { view, rules: &rules, claimed: &[] })?;
        let is_busy = decision.yields || !decision.starts.is_empty();
        for (key, gpus) in decision.starts {
            let entry = &self.desk.lists[0].entries[key];
            let needs = Criteria::new(&entry.ticket.needs, &rules).spelled_out();
            let start = Start { attempt: entry.id.clone(), gpus, needs };
            let outcome =
                self.proxy.start(&start).unwrap_or_else(|trouble| Outcome::Failed(trouble.to_string()));
            self.desk.note_outcome(&start.attempt, &outcome);
            (self.view, self.listed_at) = (None, None);
        }
        Ok(is_busy)
    }

    /// In a thread, since large results must hold up neither starts nor logs. Returns whether it has begun to.
    fn collect(&mut self, id: AttemptId, fate: Fate) -> bool {
        let is_resting = |(count, at): &(u32, Instant)| {
            at.elapsed() < (SOONEST * (4 << count.min(&10))).min(LONGEST_RESPITE)
        };
        if self.collectors.len() >= MOST_COLLECTORS
            || self.collectors.contains_key(&id)
            || self.setbacks.get(&id).is_some_and(is_resting)
        {
            return false;
        }
        let (pool, host, attempt) = (self.pool.path().to_owned(), self.proxy.host.clone(), id.clone());
        let collect = move || {
            let context = Context::open(&pool, false).ok()?;
            let mut proxy = Proxy::new(&context, &host).ok()?;
            proxy
                .flight(&attempt)
                .ok()?
                .map_or(Some(()), |flight| proxy.collect(&flight, &fate).ok().map(drop))
        };
        self.collectors.insert(id, thread::spawn(move || collect().is_some()));
        true
    }
}
