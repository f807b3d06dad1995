//! Whether a card is free for a job, and if not, what is in the way.

use crate::booking::after;
use crate::needs::NEVER_FREE_MB;
use crate::{
    Card, Criteria, Gpu, Hold, HostShortfall, HostView, IDLE_BELOW, Needs, Obstacle, Occupant, Rules, Sample,
    Sharer, Vendor,
};

impl Card {
    /// The first thing that keeps the job off this card, the most lasting first.
    pub fn obstacle(&self, criteria: Criteria) -> Option<Obstacle> {
        self.mismatch(criteria)
            .or_else(|| self.gpu.fault.clone().map(Obstacle::Fault))
            .or_else(|| self.hold.clone().map(Obstacle::Held))
            .or_else(|| self.rest_in_the_way(criteria))
            .or_else(|| self.booking_in_the_way(criteria))
            .or_else(|| self.sharers.first().and_then(|_| self.crowding(criteria)))
            .or_else(|| self.outside_use(criteria))
            .or_else(|| self.crowding(criteria))
    }

    /// The obstacle that other jobs and bookings put on the card, whatever the driver says.
    pub fn prior_claim(&self, criteria: Criteria) -> Option<Obstacle> {
        self.hold
            .clone()
            .map(Obstacle::Held)
            .or_else(|| self.booking_in_the_way(criteria))
            .or_else(|| self.crowding(criteria))
    }

    /// An obstacle that no waiting removes.
    pub fn mismatch(&self, criteria: Criteria) -> Option<Obstacle> {
        let (gpu, needs) = (&self.gpu, criteria.needs);
        if self.excluded {
            return Some(Obstacle::Excluded);
        }
        if !needs.gpu_ids.is_empty() && !needs.gpu_ids.contains(&gpu.index) {
            return Some(Obstacle::NotAskedFor);
        }
        let names_it = |entry: &String| {
            entry.parse().map_or(gpu.uuid.starts_with(entry), |index: u32| index == gpu.index)
        };
        let is_visible = match gpu.vendor {
            Vendor::Nvidia => needs.visible.is_empty() || needs.visible.iter().any(names_it),
            Vendor::Amd => needs
                .visible_to_rocm
                .as_ref()
                .zip(gpu.rocr_index)
                .is_none_or(|(all, index)| all.contains(&index)),
        };
        if gpu.integrated {
            return Some(Obstacle::Integrated);
        } else if let Some(obstacle) = criteria.other_hardware(gpu) {
            return Some(obstacle);
        } else if !is_visible {
            return Some(Obstacle::NotVisible);
        }
        if let Some(mb) = needs.outgrown_mb.filter(|&mb| gpu.memory_total_mb.is_some_and(|total| total < mb))
        {
            return Some(Obstacle::Outgrown { mb });
        }
        if let Some(model) = &needs.gpu_model {
            let plain = |text: &str| text.to_lowercase().replace(['_', '-'], " ");
            if !plain(gpu.name.as_deref().unwrap_or_default()).contains(&plain(model)) {
                return Some(Obstacle::OtherModel);
            }
        }
        if gpu.mig {
            return Some(Obstacle::Mig);
        }
        if gpu.slice.is_some() && needs.gpus > 1 {
            return Some(Obstacle::OneSliceAJob);
        }
        if gpu.exclusive_process && needs.share_mb.is_some() {
            return Some(Obstacle::ExclusiveMode);
        }
        let with_reserve =
            needs.share_mb.map_or(0, |mb| mb.saturating_add(criteria.rules.sharing.reserve_mb));
        let (ceiling_mb, needed_mb) = (gpu.ceiling_mb()?, criteria.min_free_mb().max(with_reserve));
        // No wait would free that little.
        let at_rest = |free: &u64| {
            ceiling_mb.abs_diff(*free) <= NEVER_FREE_MB && !self.is_taken() && gpu.compute_processes() == 0
        };
        let ceiling_mb = gpu.memory_free_mb.filter(at_rest).unwrap_or(ceiling_mb);
        (ceiling_mb < needed_mb).then_some(Obstacle::TooSmall { ceiling_mb, needed_mb })
    }

    fn rest_in_the_way(&self, criteria: Criteria) -> Option<Obstacle> {
        let asker = criteria.asker?;
        let rest = self.rests.iter().find(|rest| rest.user == asker.user && rest.until > asker.now)?;
        Some(Obstacle::Resting { ends_in_s: rest.until.abs_diff(asker.now) / 1_000_000 + 1 })
    }

    /// No one reading proves a card idle, so every reading must agree.
    fn outside_use(&self, criteria: Criteria) -> Option<Obstacle> {
        let gpu = &self.gpu;
        let (Some(used_mb), Some(free_mb)) = (gpu.memory_used_mb, gpu.memory_free_mb) else {
            return Some(Obstacle::UnknownMemory);
        };
        // On a shared card, load and memory in use are to be expected.
        let (utilization, is_shared) =
            (if self.sharers.is_empty() { self.load() } else { 0 }, !self.sharers.is_empty());
        if utilization > 90 && used_mb <= 16 {
            return Some(Obstacle::Wedged { utilization });
        }
        if !criteria.needs.allow_proc {
            let users = self.intruders();
            if !users.is_empty() || (!is_shared && gpu.compute_processes() > 0) {
                return Some(Obstacle::Processes { users });
            }
            let mb = gpu.compute_memory_mb().unwrap_or(used_mb);
            if !is_shared && mb > criteria.rules.max_used_mem_mb {
                return Some(Obstacle::MemoryInUse { mb });
            }
        }
        let (needed_mb, most) = (criteria.min_free_mb(), criteria.max_util());
        if free_mb < needed_mb {
            return Some(Obstacle::LowMemory { free_mb, needed_mb });
        }
        (utilization > most).then_some(Obstacle::Load { utilization, most })
    }

    /// The utilisation that counts against the card.
    pub(crate) fn load(&self) -> u64 {
        self.gpu.utilization_gpu.filter(|_| !self.just_released).unwrap_or(0)
    }

    /// Marks the card as it will be once that job has its lock.
    pub fn give_to(&mut self, job_id: &str, user: &str, share_mb: Option<u64>, ends_by: Option<i64>) {
        let (job_id, user) = (job_id.into(), user.into());
        match share_mb {
            Some(share_mb) => self.sharers.push(Sharer { job_id, user, share_mb, ends_by, pids: Vec::new() }),
            None => self.hold = Some(Hold::Job { job_id, user, ends_by }),
        }
    }

    /// Whether a job is on it, or its lock cannot be read.
    pub fn is_taken(&self) -> bool {
        !self.sharers.is_empty() || matches!(self.hold, Some(Hold::Job { .. } | Hold::Unreadable { .. }))
    }

    /// Whether that job has it, whole or a share.
    pub fn has_job(&self, job_id: &str) -> bool {
        self.hold.as_ref().is_some_and(|hold| hold.is_lock_of(job_id))
            || self.sharers.iter().any(|sharer| sharer.job_id == job_id)
    }

    /// Idle cards of one tier are all equally good.
    pub fn is_idle(&self) -> bool {
        let little_memory = self.gpu.memory_used_mb.is_some_and(|mb| mb < 1024);
        self.gpu.compute_processes() == 0 && self.load() == 0 && little_memory
    }
}

impl HostView {
    /// Whether it is a card in MIG mode, whose slices stand for it.
    pub fn has_slices_of(&self, gpu: &Gpu) -> bool {
        gpu.mig && self.cards.iter().any(|card| card.gpu.index == gpu.index && card.gpu.slice.is_some())
    }

    /// Whether some user's job could have a card or a share of one now, without options that let it in beside others.
    pub fn has_card_to_give(&self, rules: &Rules) -> bool {
        let smallest = [None, Some(1)].map(|share_mb| Needs {
            share_mb,
            min_free_mem_mb: Some(0),
            ..Needs::on_any_hardware()
        });
        smallest
            .iter()
            .any(|needs| self.cards.iter().any(|card| card.obstacle(Criteria::new(needs, rules)).is_none()))
    }

    /// What the host lacks for the job beside cards. A host whose resources are not known lacks nothing.
    pub fn lack(&self, criteria: Criteria) -> Option<HostShortfall> {
        if let Some(lack) = criteria.lack_of_arch(self.arch) {
            return Some(lack);
        }
        let (mut resources, needed) = (self.resources?, criteria.amount());
        self.requests.iter().for_each(|request| resources.promise(request.amount));
        resources.lack_for_good(needed).or_else(|| resources.lack_now(needed))
    }

    /// Whether the host would lack nothing for the job if all jobs with promises had ended.
    pub(crate) fn lacks_only_what_is_promised(&self, criteria: Criteria) -> bool {
        criteria.lack_of_arch(self.arch).is_none()
            && self.resources.is_none_or(|mut resources| {
                resources.release(resources.promised, 0);
                resources.lack_now(criteria.amount()).is_none()
            })
    }

    /// Whether an ordinary job could have anything now, or once pre-emptible jobs have given way.
    pub fn has_anything_to_give(&self, rules: &Rules) -> bool {
        !self.preemptible.is_empty() || self.has_card_to_give(rules)
    }

    /// Marks the host as it will be once that job has these cards, and what else it needs.
    pub fn give_to(&mut self, job_id: &str, gpus: &[Gpu], criteria: Criteria) {
        let user = criteria.asker.map_or("", |asker| asker.user);
        let ends_by = criteria.asker.and_then(|asker| Some(after(asker.now, asker.time_limit?)));
        let cards = self.cards.iter_mut().filter(|card| gpus.iter().any(|gpu| gpu.uuid == card.gpu.uuid));
        cards.for_each(|card| card.give_to(job_id, user, criteria.needs.share_mb, ends_by));
        self.free_cores = self.free_cores.saturating_sub(gpus.is_empty().into());
        self.resources.iter_mut().for_each(|resources| resources.promise(criteria.amount()));
    }

    /// How many more jobs without a GPU it would take, beside the askers among them.
    pub fn cores_to_give(&self) -> u32 {
        let askers = self.requests.iter().filter(|request| request.gpu_uuids.is_empty());
        self.free_cores.saturating_sub(askers.count() as u32)
    }

    /// Whether the job would fit if everyone else left and every fault were mended.
    pub fn could_ever_fit(&self, criteria: Criteria) -> bool {
        criteria.lack_of_arch(self.arch).is_none()
            && self.suitable_cards(criteria) >= criteria.needs.gpus as usize
            && self.resources.is_none_or(|resources| resources.lack_for_good(criteria.amount()).is_none())
    }

    /// The most cards that the job could ever have here.
    pub fn suitable_cards(&self, criteria: Criteria) -> usize {
        self.most_of_one_vendor(|card| {
            criteria.lack_of_arch(self.arch).is_none() && card.mismatch(criteria).is_none()
        })
    }

    pub(crate) fn most_of_one_vendor(&self, counts: impl Fn(&Card) -> bool) -> usize {
        let of = |vendor| self.cards.iter().filter(|card| card.gpu.vendor == vendor && counts(card)).count();
        of(Vendor::Nvidia).max(of(Vendor::Amd))
    }
}

impl Sample {
    /// `None` if the card's load is not known.
    pub fn of(card: &Card) -> Option<Sample> {
        let tenths = |load: u64| ((load.min(100) + 10 - IDLE_BELOW) / 10) as u8;
        let load = card.gpu.utilization_gpu?;
        // The driver lists an outsider beside a job too, and a card that has one is no quiet one.
        let holder = if let Some(Hold::Job { user, .. }) = &card.hold { Some(user) } else { None };
        if card.is_taken() && card.intruders().iter().all(|user| Some(user) == holder) {
            return Some(Sample { occupant: Occupant::Job, tenths: tenths(load) });
        }
        // A desktop draws some load, and is in nobody's way. These are not the pool's thresholds, so that a
        // letter means the same whenever it was written.
        let is_used =
            card.gpu.compute_processes() > 0 || card.gpu.compute_memory_mb() > Some(1024) || card.load() > 10;
        Some(match is_used {
            true => Sample { occupant: Occupant::Outsider, tenths: tenths(load) },
            false => Sample { occupant: Occupant::Nobody, tenths: 0 },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{card, held};
    use crate::{Needs, Rules};

    fn judge(needs: &Needs, change: impl FnOnce(&mut Card)) -> Option<Obstacle> {
        let mut card = card(0, 24_000);
        change(&mut card);
        card.obstacle(Criteria::new(needs, &Rules::default()))
    }

    fn plain(change: impl FnOnce(&mut Card)) -> Option<Obstacle> {
        judge(&Needs::default(), change)
    }

    #[test]
    fn any_one_sign_of_use_makes_a_card_busy() {
        assert_eq!(plain(|_| ()), None);
        assert_eq!(plain(|c| c.gpu.process_count = Some(1)), Some(Obstacle::Processes { users: vec![] }));
        assert_eq!(plain(|c| c.gpu.memory_used_mb = Some(1024)), None);
        assert_eq!(plain(|c| c.gpu.memory_used_mb = Some(1025)), Some(Obstacle::MemoryInUse { mb: 1025 }));
        assert_eq!(plain(|c| c.gpu.utilization_gpu = Some(10)), None);
        assert_eq!(
            plain(|c| c.gpu.utilization_gpu = Some(11)),
            Some(Obstacle::Load { utilization: 11, most: 10 })
        );
        assert_eq!(plain(|c| c.hold = Some(held("ana"))), Some(Obstacle::Held(held("ana"))));
    }

    #[test]
    fn a_desktops_memory_does_not_count() {
        let desktop =
            |c: &mut Card| (c.gpu.memory_used_mb, c.gpu.graphics_memory_mb) = (Some(3000), Some(2500));
        assert_eq!(plain(desktop), None);
    }

    #[test]
    fn unknown_utilisation_passes_and_unknown_memory_does_not() {
        assert_eq!(plain(|c| c.gpu.utilization_gpu = None), None);
        assert_eq!(plain(|c| c.gpu.memory_free_mb = None), Some(Obstacle::UnknownMemory));
    }

    #[test]
    fn allow_proc_waives_processes_and_used_memory_only() {
        let needs = Needs { allow_proc: true, ..Needs::default() };
        let shared = |c: &mut Card| (c.gpu.process_count, c.gpu.memory_used_mb) = (Some(2), Some(9000));
        assert_eq!(judge(&needs, shared), None);
        let low = Obstacle::LowMemory { free_mb: 100, needed_mb: 8192 };
        assert_eq!(judge(&needs, |c| c.gpu.memory_free_mb = Some(100)), Some(low));
        assert!(judge(&needs, |c| c.hold = Some(held("ana"))).is_some());
    }

    #[test]
    fn full_load_with_no_memory_is_wedged_unless_a_job_has_just_left() {
        let needs = Needs { max_util: Some(100), ..Needs::default() };
        assert_eq!(
            judge(&needs, |c| c.gpu.utilization_gpu = Some(91)),
            Some(Obstacle::Wedged { utilization: 91 })
        );
        assert_eq!(plain(|c| (c.gpu.utilization_gpu, c.just_released) = (Some(100), true)), None);
    }

    #[test]
    fn the_model_is_a_case_blind_substring() {
        let model = |text: &str| Needs { gpu_model: Some(text.into()), ..Needs::default() };
        assert_eq!(judge(&model("a4"), |_| ()), None);
        assert_eq!(judge(&model("rtx_3090"), |card| card.gpu.name = Some("GeForce RTX 3090".into())), None);
        assert_eq!(judge(&model("H100"), |_| ()), Some(Obstacle::OtherModel));
    }

    #[test]
    fn memory_that_the_driver_reserves_can_never_be_had() {
        let needs = Needs { min_free_mem_mb: Some(24_000), ..Needs::default() };
        let too_small = Obstacle::TooSmall { ceiling_mb: 23_500, needed_mb: 24_000 };
        assert_eq!(judge(&needs, |c| c.gpu.memory_reserved_mb = Some(500)), Some(too_small));
    }
}
