//! The search's state, and how it asks hosts and takes their surveys.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Attempt, AttemptId, Spec, Ticket, Workdir};
use gpudibs_locks::Locks;
use gpudibs_policy::{ChosenHosts, Criteria, Grade, Hold, HostView, Offer, Rules, best_host};
use gpudibs_pool::{Hints, Host, LastFailure, Timestamp, account, text};
use gpudibs_protocol::{HostFault, Survey};

use crate::backends::hosts::drivers::{Answer, Drivers, take_answers};
use crate::backends::hosts::launch::candidate::{Candidate, Stage, able_machines};
use crate::backends::hosts::launch::ranking::Allocation;
use crate::backends::hosts::launch::refusal;
use crate::backends::hosts::ssh::{HostError, Pending};
use crate::context::Context;
use crate::failure::{Failure, Kind, Result};
use crate::reasons;

/// How long the first hosts get before more are asked, over warm connections and over new ones.
pub(super) const WIDEN_WARM: Duration = Duration::from_millis(150);
const WIDEN_COLD: Duration = Duration::from_millis(700);

pub enum Goal {
    /// The job cannot queue, so every host is asked before the job is refused.
    StartNow,
    /// The job can queue, so hosts that are unlikely to take it are left to the runners.
    StartOrWait,
    /// The job may not start yet, for this reason. The search only needs one host that could run it.
    Wait(String),
}

/// The attempt that the search finds a host for.
pub struct Placement<'a> {
    pub id: AttemptId,
    pub ticket: &'a Ticket,
    /// `None` for `gpudibs advise`, which has no job.
    pub workdir: Option<&'a Workdir>,
}

impl<'a> Placement<'a> {
    pub fn of(spec: &'a Spec, ticket: &'a Ticket) -> Placement<'a> {
        Placement { id: spec.id(), ticket, workdir: Some(&spec.workdir) }
    }
}

/// The victims that have been asked to give way.
pub(super) struct AskedVictims {
    /// Their hosts' positions among the candidates.
    pub hosts: BTreeSet<usize>,
    pub began: Instant,
    /// When the victims were seen to have gone.
    pub gone_at: Option<Instant>,
}

pub struct Chooser<'a> {
    pub(super) context: &'a Context,
    pub(super) placement: Placement<'a>,
    pub(super) user: String,
    pub(super) began: Instant,
    pub(super) allocation: Allocation<'a>,
    pub(super) goal: Goal,
    pub(super) drivers: Drivers,
    /// The surveys that have been asked for, each with its candidate's position.
    pub(super) surveys: Vec<(usize, Pending<HostView>)>,
    pub(super) hints: Hints,
    pub(super) rules: Rules,
    pub(super) candidates: Vec<Candidate>,
    pub(super) wave: usize,
    pub(super) widen_at: Instant,
    /// A request to start the job was sent, and its outcome is unknown, so the job may be running.
    pub(super) unsure: bool,
    pub(super) victims: Option<AskedVictims>,
    pub(super) journal: String,
}

impl<'a> Chooser<'a> {
    pub fn new(context: &'a Context, placement: Placement<'a>, goal: Goal) -> Result<Chooser<'a>> {
        let allowed = || {
            Ok::<_, Failure>(
                context.hosts()?.iter().filter(|host| placement.ticket.needs.allows_host(&host.name)),
            )
        };
        let (hints, locks) = (context.take_hints(), Locks::open(&context.pool)?);
        let glance = locks.glance()?;
        let candidates: Vec<_> = allowed()?
            .filter(|host| host.enabled && host.takes(&placement.ticket.needs))
            .map(|host| Candidate::new(host, &hints, &locks, &glance))
            .collect();
        if candidates.is_empty() {
            let disabled = allowed()?.map(|host| (host.name.clone(), why_left_out(host)));
            return Err(Failure::usage("every host is disabled or excluded")
                .details(reasons::by_host(disabled))
                .hint("allow other hosts; `gpudibs gpus` lists them"));
        }
        let (drivers, rules) = (Drivers::new(context)?, context.pool.settings.select.clone());
        let mut chooser = Chooser {
            context,
            allocation: Allocation::new(
                context,
                placement.ticket.needs.gpus > 0 && !matches!(goal, Goal::Wait(_)),
            ),
            wave: placement.ticket.needs.host_count(),
            placement,
            user: account::my_name(),
            began: Instant::now(),
            goal,
            drivers,
            surveys: Vec::new(),
            hints,
            rules,
            candidates,
            widen_at: Instant::now(),
            unsure: false,
            victims: None,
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
        self.drivers.connections.dial();
    }

    pub fn hints(&self) -> &Hints {
        &self.hints
    }

    pub(super) fn consult_allocator(&mut self) {
        let mut allocation = std::mem::take(&mut self.allocation);
        allocation.consult(self.context, &self.candidates, self.criteria());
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

    pub(super) fn criteria(&self) -> Criteria<'_> {
        Criteria::new(&self.placement.ticket.needs, &self.rules)
            .by(gpudibs_pool::asker(&self.user, self.placement.ticket.time_limit()))
    }

    pub(super) fn refusal(&self) -> Failure {
        match (refusal::explain(&self.candidates, self.criteria()), &self.goal) {
            (busy, Goal::Wait(why)) if busy.kind == Kind::NoGpuNow => {
                busy.saying(format!("the job cannot start now: {why}"))
            }
            (failure, _) => failure.details(reasons::by_host(self.reasons())),
        }
    }

    /// The best free cards, with the position of each host that gives some, and the grade of them all.
    pub(super) fn best(&self) -> Option<(Vec<(usize, Offer)>, Grade)> {
        if matches!(self.goal, Goal::Wait(_)) {
            return None;
        } else if self.placement.ticket.needs.spans_hosts() {
            let ChosenHosts { hosts, grade, .. } = self.best_hosts()?;
            return Some((
                hosts.into_iter().map(|(at, offer)| Some((at, offer?))).collect::<Option<_>>()?,
                grade,
            ));
        }
        let views =
            self.candidates.iter().enumerate().filter_map(|(at, candidate)| Some((at, candidate.view()?)));
        let (at, offer) = best_host(views, self.criteria())?;
        let grade = offer.grade;
        Some((vec![(at, offer)], grade))
    }

    /// The hosts not heard from that could beat an offer. With no offer and no way to wait, that is
    /// all of them, since hints can be wrong.
    pub(super) fn rivals(&self, to_beat: Option<Grade>) -> Vec<usize> {
        let (can_wait, has_heard_any) = (self.can_wait(), self.has_heard_any());
        let could_win = |candidate: &Candidate| match (to_beat, &self.goal) {
            // The allocator's order is final. Only a host that is asked again after a setback is still waited for.
            (Some(_), _) if self.allocation.has_spoken() => candidate.setbacks > 0,
            (Some(grade), _) => candidate.best_grade.is_some_and(|best_grade| best_grade < grade),
            (None, Goal::Wait(_)) => !can_wait,
            (None, _) => !can_wait || candidate.best_grade.is_some(),
        };
        let refuses = |candidate: &Candidate| {
            candidate.last_failure == Some(LastFailure::LoginRefused) && has_heard_any
        };
        let is_rival =
            |candidate: &Candidate| candidate.is_open() && could_win(candidate) && !refuses(candidate);
        (0..self.candidates.len()).filter(|&at| is_rival(&self.candidates[at])).collect()
    }

    /// Whether the job may queue, and enough hosts that could run it have answered.
    pub(super) fn can_wait(&self) -> bool {
        !matches!(self.goal, Goal::StartNow)
            && able_machines(&self.candidates, self.criteria()) >= self.placement.ticket.needs.host_count()
    }

    pub(super) fn has_heard_any(&self) -> bool {
        self.candidates.iter().any(|candidate| candidate.view().is_some())
    }

    pub(super) fn is_awaited(&self, rival: &Candidate, has_fallback: bool) -> bool {
        let is_recent = !matches!(rival.stage, Stage::Asked(at) if at.elapsed() >= Candidate::PATIENCE);
        match (has_fallback, rival.has_failed_lately()) {
            (true, true) => false,
            (true, false) => is_recent,
            (false, true) => is_recent || !self.has_heard_any(),
            (false, false) => true,
        }
    }

    /// Asks the next few rivals, if those asked so far have answered or are slow.
    pub(super) fn widen(&mut self, rivals: &[usize]) {
        let (mut unasked, asked): (Vec<usize>, Vec<usize>) =
            rivals.iter().partition(|&&at| matches!(self.candidates[at].stage, Stage::Unasked));
        if unasked.is_empty() || (!asked.is_empty() && Instant::now() < self.widen_at) {
            return;
        }
        unasked.sort_by_cached_key(|&at| {
            let it = &self.candidates[at];
            (
                it.has_failed_lately(),
                it.best_grade.is_none(),
                it.best_grade,
                it.hinted.is_none(),
                it.crowded,
                it.last_failure,
                !self.drivers.connections.is_warm(&it.host),
            )
        });
        // If an unknown host comes first, nothing tells the unknown ones apart.
        let is_unknown = |&&at: &&usize| {
            self.placement.ticket.needs.gpus > 0
                && self.candidates[at].hinted.is_none()
                && !self.candidates[at].has_failed_lately()
        };
        unasked.truncate(self.wave.max(unasked.iter().take_while(is_unknown).count()));
        let all_warm = unasked.iter().all(|&at| self.drivers.connections.is_warm(&self.candidates[at].host));
        self.widen_at = Instant::now()
            + if all_warm && self.wave == self.placement.ticket.needs.host_count() {
                WIDEN_WARM
            } else {
                WIDEN_COLD
            };
        self.wave = self.wave.saturating_mul(4);
        unasked.into_iter().for_each(|at| self.ask(at));
    }

    pub(super) fn ask(&mut self, at: usize) {
        let newcomer = (!matches!(self.goal, Goal::Wait(_)))
            .then(|| Box::new((self.placement.id.clone(), self.placement.ticket.clone())));
        let request = Survey {
            probe: self.placement.ticket.needs.gpus > 0,
            workdir: self.placement.workdir.cloned(),
            expects_start: newcomer.is_some()
                && self.candidates[at].best_grade.is_some()
                && self.wave <= 4 * self.placement.ticket.needs.host_count(),
            newcomer,
        };
        self.surveys.push((at, self.drivers.of(&self.candidates[at].host).survey(request)));
        self.candidates[at].stage = Stage::Asked(Instant::now());
    }

    pub(super) fn listen(&mut self) {
        if !self.take_surveys() {
            self.drivers.wait(Duration::from_millis(25));
            self.take_surveys();
        }
    }

    /// Waits for one answer, and takes the surveys that come meanwhile. `None` on an interrupt, or on giving up.
    pub(super) fn await_answer<T>(
        &mut self,
        pending: Pending<T>,
        gives_up: impl Fn() -> bool,
    ) -> Option<Answer<T>> {
        loop {
            self.drivers.wait(Duration::from_millis(500));
            let has_surveys = self.take_surveys();
            match pending.take() {
                None if has_surveys || !(self.context.is_interrupted() || gives_up()) => {}
                answer => return answer,
            }
        }
    }

    /// Takes in the surveys that have been answered, and returns whether there were any.
    pub(super) fn take_surveys(&mut self) -> bool {
        let answers = take_answers(&mut self.surveys);
        let has_any = !answers.is_empty();
        for (at, answer) in answers {
            match answer {
                Ok(view) => self.take_view(at, view),
                Err(HostError::Helper(HostFault::NoWorkdir(why))) => {
                    self.note(at, &why.to_string());
                    self.candidates[at].stage = Stage::NoWorkdir(why);
                }
                Err(error) => self.take_error(at, error),
            }
            self.update_rules();
        }
        has_any
    }

    pub(super) fn take_view(&mut self, at: usize, mut view: HostView) {
        self.allocation.mark(&mut view);
        let name = &self.candidates[at].host.name;
        if self.placement.ticket.needs.gpus > 0 {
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

    pub(super) fn take_error(&mut self, at: usize, error: HostError) {
        self.note(at, &error.to_string());
        let candidate = &mut self.candidates[at];
        if matches!(error, HostError::Dropped(_)) && candidate.setbacks < 2 {
            candidate.setbacks += 1;
            candidate.stage = Stage::Unasked;
            return;
        }
        self.hints.note_failure(&candidate.host.name, error.last_failure());
        candidate.stage = Stage::Failed(error);
    }

    /// Updates the rules for choosing cards. The default minimum of free memory is waived if no card is that large.
    pub(super) fn update_rules(&mut self) {
        let settings = &self.context.pool.settings;
        let is_unknown = |candidate: &Candidate| {
            candidate.is_open() && candidate.hinted.is_none() && !candidate.has_failed_lately()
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

    pub(super) fn weigh_all(&mut self) {
        let asker = gpudibs_pool::asker(&self.user, self.placement.ticket.time_limit());
        let criteria = Criteria::new(&self.placement.ticket.needs, &self.rules).by(asker);
        self.candidates.iter_mut().for_each(|candidate| candidate.weigh(criteria, &self.hints));
    }

    /// Whether the lock is from a start of ours whose answer was lost, and not from another command's retry.
    pub(super) fn is_ours(&self, hold: Option<&Hold>) -> bool {
        self.unsure && hold.is_some_and(|hold| hold.is_lock_of(self.placement.id.job.as_str()))
    }

    /// Has the host asked again, up to a deadline: an earlier start's supervisor has locked cards, and will claim.
    pub(super) fn await_earlier_try(&mut self, at: usize) {
        let settings = &self.context.pool.settings;
        if self.began.elapsed() < 2 * (settings.ssh.connect_timeout + settings.probe.timeout) {
            std::thread::sleep(Duration::from_millis(100));
            self.candidates[at].stage = Stage::Unasked;
        } else {
            self.candidates[at].stage =
                Stage::Failed(HostError::Fault("an earlier start of this job is stuck there".into()));
        }
    }

    pub fn reasons(&self) -> Vec<(String, String)> {
        let reason =
            |host: &Host| match self.candidates.iter().find(|candidate| candidate.host.name == host.name) {
                Some(candidate) => Some((host.name.clone(), candidate.reason(self.criteria()))),
                None => self
                    .placement
                    .ticket
                    .needs
                    .allows_host(&host.name)
                    .then(|| (host.name.clone(), why_left_out(host))),
            };
        self.context.pool.settings.hosts.iter().filter_map(reason).collect()
    }

    pub(super) fn note(&mut self, at: usize, what: &str) {
        self.journal +=
            &format!("{} {} {}\n", Timestamp::now(), self.candidates[at].host.name, text::printable(what));
    }
}

pub(super) fn is_claimed(attempt: &Attempt) -> bool {
    attempt.dir.refresh();
    attempt.has_claim().unwrap_or(false)
}

/// Why a host that the job's options allow is still no candidate.
fn why_left_out(host: &Host) -> String {
    if host.enabled { "has no shared disk: add --sync to use it".into() } else { host.disabled_reason() }
}
