//! Finding a job its host without asking them all.
//!
//! The most promising host is asked first. An offer is taken as soon as no other host could beat it,
//! and the circle widens when an answer is slow or disappointing.

mod report;
mod start;

use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, Spec, Ticket, Workdir};
use gpudibs_locks::Locks;
use gpudibs_policy::{Criteria, Grade, HostView, Offer, Rules};
use gpudibs_pool::{Hints, Lapse, Timestamp, account, text};
use gpudibs_remote::protocol::{Reply, Request};

use super::candidate::{Candidate, Stage};
use super::ranking::Allocation;
use super::refusal;
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::sessions::Sessions;
use crate::ssh::{Answer, Trouble};
use crate::{interrupt, output};

/// How long an offer in hand waits for a host that might beat it.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// How long the first hosts get before more are asked, over warm connections and over new ones.
const WIDEN_WARM: Duration = Duration::from_millis(150);
const WIDEN_COLD: Duration = Duration::from_millis(700);

pub enum Aim {
    /// Every host is heard out before the answer is no.
    StartNow,
    /// The job can queue, so hosts that are unlikely to take it are left to the runners.
    StartOrWait,
    /// It may not start yet, for this reason. One host that could run it is all that is needed.
    Wait(String),
}

/// What is to be placed.
pub struct Wish<'a> {
    pub id: AttemptId,
    pub ticket: &'a Ticket,
    /// `None` for advice.
    pub workdir: Option<&'a Workdir>,
}

impl<'a> Wish<'a> {
    pub fn of(spec: &'a Spec, ticket: &'a Ticket) -> Wish<'a> {
        Wish { id: spec.id(), ticket, workdir: Some(&spec.workdir) }
    }
}

pub struct Chooser<'a> {
    context: &'a Context,
    wish: Wish<'a>,
    user: String,
    began: Instant,
    allocation: Allocation<'a>,
    aim: Aim,
    sessions: Sessions<'a>,
    hints: Hints,
    rules: Rules,
    candidates: Vec<Candidate>,
    wave: usize,
    widen_at: Instant,
    /// A start was sent, and what came of it is not known.
    unsure: bool,
    journal: String,
}

impl<'a> Chooser<'a> {
    pub fn new(context: &'a Context, wish: Wish<'a>, aim: Aim) -> Result<Chooser<'a>> {
        let allowed = || {
            Ok::<_, Failure>(context.hosts()?.iter().filter(|host| wish.ticket.needs.allows_host(&host.name)))
        };
        let (hints, locks) = (Hints::load(&context.pool), Locks::open(&context.pool)?);
        let glance = locks.glance()?;
        let candidates: Vec<_> = allowed()?
            .filter(|host| host.enabled && host.takes(&wish.ticket.needs))
            .map(|host| Candidate::new(&context.pool, host, &hints, &locks, &glance))
            .collect();
        if candidates.is_empty() {
            let disabled = allowed()?.map(|host| (host.name.clone(), report::why_left_out(host)));
            return Err(Failure::usage("every host is disabled or excluded")
                .details(output::by_host(disabled))
                .hint("allow other hosts; `gpudibs gpus` lists them"));
        }
        let (sessions, rules) = (Sessions::new(context)?, context.pool.settings.select.clone());
        let mut chooser = Chooser {
            context,
            allocation: Allocation::new(context, &wish, &aim),
            wish,
            user: account::my_name(),
            began: Instant::now(),
            aim,
            sessions,
            hints,
            rules,
            candidates,
            wave: 1,
            widen_at: Instant::now(),
            unsure: false,
            journal: String::new(),
        };
        if chooser.allocation.is_due() {
            chooser.wave = usize::MAX;
        }
        chooser.weigh_all();
        chooser.update_rules();
        Ok(chooser)
    }

    /// Dials the first hosts, and does not wait for them.
    pub fn set_out(&mut self) {
        self.widen(&self.rivals(None));
        self.sessions.dial();
    }

    pub fn hints(&self) -> &Hints {
        &self.hints
    }

    /// Returns once the attempt has a claim, or no host will take it.
    pub fn place(&mut self, attempt: &Attempt) -> Result<()> {
        loop {
            if interrupt::is_pressed() {
                return Err(interrupted());
            }
            if self.unsure && is_claimed(attempt) {
                return Ok(());
            }
            let best = self.best();
            let rivals = self
                .rivals(best.as_ref().map(|(_, offer)| offer.grade).filter(|_| !self.allocation.is_due()));
            let has_fallback = best.is_some() || self.can_wait();
            let is_awaited = |&at: &usize| self.is_awaited(&self.candidates[at], has_fallback);
            match (rivals.iter().any(is_awaited), best) {
                (true, _) => {
                    self.widen(&rivals);
                    self.listen();
                }
                (false, Some(_)) if self.allocation.is_due() => self.consult_allocator(),
                (false, None) => return Err(self.refusal()),
                (false, Some((at, offer))) if self.start(at, &offer, attempt) => return Ok(()),
                (false, Some(_)) => {}
            }
        }
    }

    /// If a failure to place the job means only that it must wait: why.
    pub fn reason_to_wait(&self, failure: &Failure) -> Option<String> {
        let why = if let Aim::Wait(why) = &self.aim { why } else { &failure.message };
        (failure.kind == Kind::NoGpuNow).then(|| why.clone())
    }

    pub fn must_wait(&mut self, why: String) {
        self.aim = Aim::Wait(why);
    }

    /// For a job that must wait: asks until a host could run it, or none can.
    pub fn hear_enough(&mut self) -> Failure {
        loop {
            let rivals = self.rivals(None);
            if !rivals.iter().any(|&at| self.is_awaited(&self.candidates[at], false)) {
                return self.refusal();
            }
            self.widen(&rivals);
            self.listen();
        }
    }

    /// Asks every host, and says which would get the job.
    pub fn hear_everyone(&mut self) -> Result<(String, Offer)> {
        self.wave = usize::MAX;
        (0..self.candidates.len()).for_each(|at| self.ask(at));
        while self.sessions.is_waiting() {
            self.listen();
            self.sessions.hang_up_idle();
        }
        self.consult_allocator();
        let (at, offer) = self.best().ok_or_else(|| self.refusal())?;
        Ok((self.candidates[at].host.name.clone(), offer))
    }

    /// Tells a runner of the attempt's ticket: on the host where it runs, or on any that could run it.
    pub fn hand_over(&mut self, attempt: &Attempt) -> Result<()> {
        let running_on = attempt.state()?.run().map(|run| self.context.pool.settings.host(&run.host));
        let able = self.candidates.iter().filter(|candidate| candidate.could_ever_fit(self.criteria()));
        let mut troubles = Vec::new();
        for host in
            running_on.into_iter().chain(able.map(|candidate| candidate.host.clone())).collect::<Vec<_>>()
        {
            self.sessions.ask(&host, Request::HandOver(vec![attempt.id.clone()]));
            match self.answer_from(&host.name, interrupt::is_pressed) {
                Some(Ok(_)) => return Ok(()),
                Some(Err(trouble)) => troubles.push((host.name, trouble.to_string())),
                None => return Err(interrupted()),
            }
        }
        Err(Failure::failed("no host would start a runner for the queue").details(output::by_host(troubles)))
    }

    fn consult_allocator(&mut self) {
        let mut allocation = std::mem::take(&mut self.allocation);
        allocation.consult(&self.context.pool, &self.candidates, self.criteria());
        self.journal.extend(
            allocation.outcome.iter().map(|said| format!("{} {}\n", Timestamp::now(), text::printable(said))),
        );
        for candidate in &mut self.candidates {
            if let Stage::Answered(view) = &mut candidate.stage {
                allocation.mark(view);
            }
        }
        self.allocation = allocation;
    }

    fn criteria(&self) -> Criteria<'_> {
        Criteria::new(&self.wish.ticket.needs, &self.rules)
            .by(gpudibs_pool::asker(&self.user, self.wish.ticket.time_limit()))
    }

    fn refusal(&self) -> Failure {
        match (refusal::explain(&self.candidates, self.criteria()), &self.aim) {
            (busy, Aim::Wait(why)) if busy.kind == Kind::NoGpuNow => {
                busy.saying(format!("the job cannot start now: {why}"))
            }
            (failure, _) => failure.details(output::by_host(self.reasons())),
        }
    }

    fn best(&self) -> Option<(usize, Offer)> {
        let offers = self
            .candidates
            .iter()
            .enumerate()
            .filter_map(|(at, candidate)| Some((at, candidate.offer(self.criteria())?)));
        offers
            .filter(|_| !matches!(self.aim, Aim::Wait(_)))
            .min_by_key(|(_, offer)| (offer.grade, offer.usage))
    }

    /// The hosts not heard from that could beat an offer. With no offer and no way to wait, that is
    /// all of them, since hints can be wrong.
    fn rivals(&self, to_beat: Option<Grade>) -> Vec<usize> {
        let (can_wait, has_heard_any) = (self.can_wait(), self.has_heard_any());
        let could_win = |candidate: &Candidate| match (to_beat, &self.aim) {
            // One that was asked anew has had its place in the allocator's order.
            (Some(_), _) if self.allocation.has_spoken() => candidate.setbacks > 0,
            (Some(grade), _) => candidate.hope.is_some_and(|hope| hope < grade),
            (None, Aim::Wait(_)) => !can_wait,
            (None, _) => !can_wait || candidate.hope.is_some(),
        };
        let refuses = |candidate: &Candidate| candidate.lapse == Some(Lapse::LoginRefused) && has_heard_any;
        let is_rival =
            |candidate: &Candidate| candidate.is_open() && could_win(candidate) && !refuses(candidate);
        (0..self.candidates.len()).filter(|&at| is_rival(&self.candidates[at])).collect()
    }

    /// Whether the job may queue, and a host that could run it has answered.
    fn can_wait(&self) -> bool {
        !matches!(self.aim, Aim::StartNow)
            && self.candidates.iter().any(|candidate| candidate.could_ever_fit(self.criteria()))
    }

    fn has_heard_any(&self) -> bool {
        self.candidates.iter().any(|candidate| candidate.view().is_some())
    }

    fn is_awaited(&self, rival: &Candidate, has_fallback: bool) -> bool {
        let is_recent = !matches!(rival.stage, Stage::Asked(at) if at.elapsed() >= PATIENCE);
        match (has_fallback, rival.is_written_off()) {
            (true, true) => false,
            (true, false) => is_recent,
            (false, true) => is_recent || !self.has_heard_any(),
            (false, false) => true,
        }
    }

    /// Asks the next few rivals, if those asked so far have answered or are slow.
    fn widen(&mut self, rivals: &[usize]) {
        let (mut unasked, asked): (Vec<usize>, Vec<usize>) =
            rivals.iter().partition(|&&at| matches!(self.candidates[at].stage, Stage::Unasked));
        if unasked.is_empty() || (!asked.is_empty() && Instant::now() < self.widen_at) {
            return;
        }
        unasked.sort_by_cached_key(|&at| {
            let it = &self.candidates[at];
            (
                it.is_written_off(),
                it.hope.is_none(),
                it.hope,
                it.hinted.is_none(),
                it.crowded,
                it.lapse,
                !self.sessions.is_warm(&it.host),
            )
        });
        // If an unknown host comes first, nothing tells the unknown ones apart.
        let is_unknown = |&&at: &&usize| {
            self.wish.ticket.needs.gpus > 0
                && self.candidates[at].hinted.is_none()
                && !self.candidates[at].is_written_off()
        };
        unasked.truncate(self.wave.max(unasked.iter().take_while(is_unknown).count()));
        let all_warm = unasked.iter().all(|&at| self.sessions.is_warm(&self.candidates[at].host));
        self.widen_at = Instant::now() + if all_warm && self.wave == 1 { WIDEN_WARM } else { WIDEN_COLD };
        self.wave = self.wave.saturating_mul(4);
        unasked.into_iter().for_each(|at| self.ask(at));
    }

    fn ask(&mut self, at: usize) {
        let newcomer = (!matches!(self.aim, Aim::Wait(_)))
            .then(|| Box::new((self.wish.id.clone(), self.wish.ticket.clone())));
        let request = Request::Survey {
            probe: self.wish.ticket.needs.gpus > 0,
            workdir: self.wish.workdir.cloned(),
            expects_start: newcomer.is_some() && self.candidates[at].hope.is_some() && self.wave <= 4,
            newcomer,
        };
        self.sessions.ask(&self.candidates[at].host, request);
        self.candidates[at].stage = Stage::Asked(Instant::now());
    }

    fn listen(&mut self) {
        if let Some((host, answer)) = self.sessions.next(Duration::from_millis(25)) {
            self.take_survey(&host, answer);
        }
    }

    fn take_survey(&mut self, host: &str, answer: Answer) {
        let Some(at) = self.candidates.iter().position(|candidate| candidate.host.name == host) else {
            return;
        };
        match answer {
            Ok(Reply::View(view)) => self.take_view(at, view),
            Ok(Reply::NoWorkdir(why)) => {
                self.note(at, &why);
                self.candidates[at].stage = Stage::NoWorkdir(why);
            }
            Ok(_) => self.take_trouble(at, Trouble::OffTopic),
            Err(trouble) => self.take_trouble(at, trouble),
        }
        self.update_rules();
    }

    fn take_view(&mut self, at: usize, mut view: HostView) {
        self.allocation.mark(&mut view);
        let name = &self.candidates[at].host.name;
        if self.wish.ticket.needs.gpus > 0 {
            self.hints.note_view(name, &view);
        }
        let gpus: Vec<_> = view.cards.iter().map(|card| &card.gpu).collect();
        self.note(at, &format!("probed {}", serde_json::to_string(&gpus).unwrap_or_default()));
        let is_ours = view.cards.iter().any(|card| self.is_ours(card.hold.as_ref()));
        self.candidates[at].stage = Stage::Answered(view);
        if is_ours {
            self.await_earlier_try(at);
        }
    }

    fn take_trouble(&mut self, at: usize, trouble: Trouble) {
        self.note(at, &trouble.to_string());
        let candidate = &mut self.candidates[at];
        if matches!(trouble, Trouble::Dropped(_)) && candidate.setbacks < 2 {
            candidate.setbacks += 1;
            candidate.stage = Stage::Unasked;
            return;
        }
        self.hints.note_lapse(&candidate.host.name, trouble.lapse());
        candidate.stage = Stage::Troubled(trouble);
    }

    /// The default minimum of free memory is waived once every card is known to be too small.
    fn update_rules(&mut self) {
        let settings = &self.context.pool.settings;
        let is_unknown = |candidate: &Candidate| {
            candidate.is_open() && candidate.hinted.is_none() && !candidate.is_written_off()
        };
        let rules = if self.candidates.iter().any(is_unknown) {
            settings.select.clone()
        } else {
            self.hints.rules(settings)
        };
        if rules != self.rules {
            self.rules = rules;
            self.weigh_all();
        }
    }

    fn weigh_all(&mut self) {
        let asker = gpudibs_pool::asker(&self.user, self.wish.ticket.time_limit());
        let criteria = Criteria::new(&self.wish.ticket.needs, &self.rules).by(asker);
        self.candidates.iter_mut().for_each(|candidate| candidate.weigh(criteria, &self.hints));
    }

    fn note(&mut self, at: usize, what: &str) {
        self.journal +=
            &format!("{} {} {}\n", Timestamp::now(), self.candidates[at].host.name, text::printable(what));
    }
}

fn interrupted() -> Failure {
    Failure::new(Kind::Interrupted, "interrupted")
}

fn is_claimed(attempt: &Attempt) -> bool {
    attempt.dir.refresh();
    attempt.has_claim().unwrap_or(false)
}
