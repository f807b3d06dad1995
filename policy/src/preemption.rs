//! Which pre-emptible jobs are to give way to an ordinary job. Those are its **victims**, and it is their **asker**.

use std::borrow::Cow;
use std::cmp::Reverse;

use crate::{Card, Criteria, Gpu, GpuProcess, Hold, HostView, PreemptibleJob, YieldRequest, best_offer};

/// The cards that a job can have once its victims have gone.
#[derive(Clone, Debug, PartialEq)]
pub struct Preemption {
    pub gpus: Vec<Gpu>,
    pub victims: Vec<PreemptibleJob>,
}

impl Preemption {
    /// The cards of the jobs that it stops, and then the GPU time that those have run. Less is better.
    pub fn cost(&self, now: i64) -> (usize, i64) {
        let stopped = self.victims.iter().filter(|victim| !victim.is_leaving);
        stopped.fold((0, 0), |(cards, time), victim| {
            let run = now.saturating_sub(victim.started_at).max(1);
            let own = victim.gpu_uuids.len();
            (cards + own, time.saturating_add(run.saturating_mul(own.max(1) as i64)))
        })
    }

    pub fn request(&self, job_id: &str, user: &str, criteria: Criteria) -> YieldRequest {
        YieldRequest {
            job_id: job_id.into(),
            user: user.into(),
            gpu_uuids: self.gpus.iter().map(|gpu| gpu.uuid.clone()).collect(),
            amount: criteria.amount(),
            victims: self.victims.iter().map(|victim| victim.token.clone()).collect(),
            spans_hosts: criteria.needs.spans_hosts(),
        }
    }
}

/// The cheapest victims with which the job fits, each of which is needed. `None` if it fits without any, or would not
/// fit even without them all.
pub fn best_preemption(view: &HostView, criteria: Criteria, now: i64) -> Option<Preemption> {
    let offer_without = |victims: &[&PreemptibleJob]| best_offer(&view.without(victims), criteria);
    let mut all = Vec::from_iter(&view.preemptible);
    if criteria.needs.preemptible || all.is_empty() || offer_without(&all).is_none() {
        return None;
    }
    // The dearest are spared first. That can miss one large victim that does as well as several small ones together,
    // so each large one is also tried as the last to be spared.
    all.sort_by_key(|job| (job.is_leaving, Reverse(job.gpu_uuids.len()), job.started_at));
    let spare_all_but = |last: Option<usize>| {
        let mut victims = all.clone();
        let order = (0..all.len()).filter(|&at| Some(at) != last).chain(last);
        for spared in order.map(|at| all[at]) {
            let others = Vec::from_iter(victims.iter().copied().filter(|job| job.token != spared.token));
            if offer_without(&others).is_some() {
                victims = others;
            }
        }
        let gpus = offer_without(&victims).filter(|_| !victims.is_empty())?.gpus;
        Some(Preemption { gpus, victims: victims.into_iter().cloned().collect() })
    };
    let large = (0..all.len()).filter(|&at| all[at].gpu_uuids.len() > 1).map(Some);
    [None].into_iter().chain(large).filter_map(spare_all_but).min_by_key(|preemption| preemption.cost(now))
}

impl HostView {
    /// The host as it will be when these jobs have gone.
    fn without(&self, victims: &[&PreemptibleJob]) -> HostView {
        let mut view = self.clone();
        for victim in victims {
            let cards = view.cards.iter_mut().filter(|card| victim.gpu_uuids.contains(&card.gpu.uuid));
            cards.for_each(|card| card.take_from(victim));
            view.free_cores += u32::from(victim.gpu_uuids.is_empty());
            view.resources.iter_mut().for_each(|it| it.release(victim.promised, victim.memory_used_mb));
            view.preemptible.retain(|job| job.token != victim.token);
        }
        view.keep_requested_cards();
        view
    }

    /// The host as an ordinary job can have it: with all pre-emptible jobs gone.
    pub fn without_preemptible(&self) -> Cow<'_, HostView> {
        match self.preemptible.is_empty() {
            true => Cow::Borrowed(self),
            false => Cow::Owned(self.without(&Vec::from_iter(&self.preemptible))),
        }
    }

    /// Marks the host as it will be once a job has started, or has asked its victims if it has any.
    pub fn place(&mut self, taken: &Preemption, criteria: Criteria) {
        match taken.victims.is_empty() {
            true => self.give_to("", &taken.gpus, criteria),
            false => self.add_request(taken.request("", "", criteria)),
        }
    }

    pub fn add_request(&mut self, request: YieldRequest) {
        let victims = self.preemptible.iter_mut().filter(|job| request.victims.contains(&job.token));
        victims.for_each(|victim| victim.is_leaving = true);
        self.requests.push(request);
        self.keep_requested_cards();
    }

    /// Takes out the job's request, if it has one, and so opens what is kept for it.
    pub fn take_request(&mut self, job_id: &str) -> Option<YieldRequest> {
        let request = self.requests.extract_if(.., |request| request.job_id == job_id).last()?;
        for card in &mut self.cards {
            card.hold
                .take_if(|hold| matches!(hold, Hold::Kept { job_id: kept_for, .. } if kept_for == job_id));
        }
        Some(request)
    }

    fn keep_requested_cards(&mut self) {
        for YieldRequest { job_id, user, gpu_uuids, .. } in &self.requests {
            for card in self.cards.iter_mut().filter(|card| gpu_uuids.contains(&card.gpu.uuid)) {
                card.hold.get_or_insert_with(|| Hold::Kept { job_id: job_id.clone(), user: user.clone() });
            }
        }
    }
}

impl Card {
    /// The card as it will be when its pre-emptible jobs have gone, if it has no others.
    pub fn without_preemptible(&self) -> Option<Card> {
        let emptied =
            || Card { gpu: self.gpu.without_jobs(0), hold: None, sharers: Vec::new(), ..self.clone() };
        self.is_preemptible.then(emptied)
    }

    fn take_from(&mut self, victim: &PreemptibleJob) {
        let sharer = self.sharers.extract_if(.., |sharer| sharer.job_id == victim.job_id).last();
        if sharer.is_none()
            && matches!(&self.hold, Some(Hold::Job { job_id, .. }) if *job_id != victim.job_id)
        {
            return;
        }
        (self.hold, self.just_released) = (None, true);
        if self.sharers.is_empty() && !victim.allow_proc {
            let before =
                victim.gpu_uuids.iter().zip(&victim.used_before_mb).find(|(uuid, _)| **uuid == self.gpu.uuid);
            self.gpu = self.gpu.without_jobs(before.map_or(0, |(_, &mb)| mb));
            return;
        }
        let is_victims = |process: &mut GpuProcess| match &sharer {
            Some(sharer) => sharer.pids.contains(&process.pid),
            None => process.user.as_ref() == Some(&victim.user),
        };
        let gpu = &mut self.gpu;
        for process in Vec::from_iter(gpu.processes.extract_if(.., is_victims)) {
            let mb = process.memory_used_mb.unwrap_or(0);
            gpu.memory_used_mb = gpu.memory_used_mb.map(|used| used.saturating_sub(mb));
            gpu.memory_free_mb = gpu.memory_free_mb.map(|free| free.saturating_add(mb));
            gpu.process_count = gpu.process_count.map(|count| count.saturating_sub(1));
        }
    }
}

impl Gpu {
    /// The card once its compute processes have gone. A desktop's memory stays, and so does what was in use before
    /// they came, as far as that can still be there.
    fn without_jobs(&self, used_before_mb: u64) -> Gpu {
        let listed = self.processes.iter().filter_map(|process| process.memory_used_mb);
        let unlisted_mb = listed.fold(self.memory_used_mb.unwrap_or(0), u64::saturating_sub);
        let staying_mb = used_before_mb.min(unlisted_mb).max(self.graphics_memory_mb.unwrap_or(0));
        let empty = self.emptied();
        Gpu {
            memory_used_mb: Some(staying_mb),
            memory_free_mb: empty.memory_free_mb.map(|free| free.saturating_sub(staying_mb)),
            graphics_memory_mb: self.graphics_memory_mb,
            ..empty
        }
    }
}
