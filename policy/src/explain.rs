//! Refusals in a user's words.

use std::fmt;

use crate::{Card, Criteria, Hold, HostView, Obstacle, count, gigabytes};

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Excluded => write!(f, "excluded in pool.toml"),
            Self::NotAskedFor => write!(f, "not among --gpu-ids"),
            Self::NotVisible => write!(f, "not in your CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES"),
            Self::Integrated => write!(f, "integrated, beside a real card"),
            Self::OtherVendor(vendor) => write!(f, "only for --vendor {vendor}"),
            Self::OldCard { has: Some(has), needed } => {
                write!(f, "of compute capability {has}, and {needed} is needed")
            }
            Self::OldCard { has: None, .. } => write!(f, "of unknown compute capability"),
            Self::OldDriver { has: Some(has), needed } => {
                write!(f, "with a driver for CUDA {has}, and {needed} is needed")
            }
            Self::OldDriver { has: None, .. } => write!(f, "with a driver for an unknown CUDA release"),
            Self::Outgrown { mb } => write!(f, "smaller than the {mb} MB that it ran out of"),
            Self::OtherModel => write!(f, "another model"),
            Self::TooSmall { ceiling_mb, needed_mb } => {
                write!(f, "too small, {}", short_of(*ceiling_mb, "at most", *needed_mb))
            }
            Self::Mig => write!(f, "in MIG mode"),
            Self::OneSliceAJob => write!(f, "a MIG slice, of which a job can use only one"),
            Self::ExclusiveMode => write!(f, "not to be shared, in the compute mode Exclusive_Process"),
            Self::Booked { user, begins_in_s: 0, ends_in_s } => {
                write!(f, "booked by {user} for another {}", roughly(*ends_in_s))
            }
            Self::Booked { user, begins_in_s, .. } => {
                write!(
                    f,
                    "booked by {user} in {}, so only a job with a shorter --time fits",
                    roughly(*begins_in_s)
                )
            }
            Self::Shared { jobs: 0 } => write!(f, "booked by as many as may share it"),
            Self::Shared { jobs } => write!(f, "shared by {}", count(*jobs, "job")),
            Self::NoRoom { left_mb, needed_mb } => {
                write!(f, "promised to others, {}", short_of(*left_mb, "left", *needed_mb))
            }
            Self::Held(Hold::Refused { why }) => f.write_str(why),
            Self::Fault(why) => write!(f, "fault: {why}"),
            Self::Held(Hold::Kept { job_id, user }) => {
                write!(f, "kept for the queue, where {user}'s job {} is ahead", short_id(job_id))
            }
            Self::Held(Hold::Job { job_id, user, .. }) => {
                write!(f, "running {user}'s job {}", short_id(job_id))
            }
            Self::Held(Hold::Unreadable { why }) => write!(f, "locked: {why}"),
            Self::Resting { ends_in_s } => {
                write!(
                    f,
                    "resting after failed jobs, for another {} or until `gpudibs end-rest`",
                    roughly(*ends_in_s)
                )
            }
            Self::UnknownMemory => write!(f, "memory use unknown"),
            Self::Wedged { utilization } => {
                write!(f, "wedged, at {utilization} % with no memory in use")
            }
            Self::Processes { users } if users.is_empty() => write!(f, "in use outside gpudibs"),
            Self::Processes { users } => {
                write!(f, "in use outside gpudibs, by {}", users.join(", "))
            }
            Self::MemoryInUse { mb } => write!(f, "{} in use outside gpudibs", gigabytes(*mb)),
            Self::LowMemory { free_mb, needed_mb } => f.write_str(&short_of(*free_mb, "free", *needed_mb)),
            Self::Load { utilization, most } => {
                write!(f, "at {utilization} % load, above {most} %")
            }
        }
    }
}

impl Card {
    /// One of this card's obstacles in words, which also say if its jobs would give way.
    pub fn describe(&self, obstacle: &Obstacle) -> String {
        match obstacle {
            Obstacle::Held(Hold::Job { job_id, user, .. }) if self.is_preemptible => {
                format!("running {user}'s pre-emptible job {}", short_id(job_id))
            }
            Obstacle::Shared { jobs } if self.is_preemptible => {
                format!("shared by {}", count(*jobs, "pre-emptible job"))
            }
            _ => obstacle.to_string(),
        }
    }
}

/// What a host has free and what is wrong with the rest, such as
/// `2 of 4 free: GPUs 0,1 running ana's job 51be03aa`.
pub fn shortage(view: &HostView, criteria: Criteria) -> String {
    if let Some(lack) = criteria.lack_of_arch(view.arch) {
        return lack.to_string();
    }
    let cards = shortage_of_cards(view, criteria);
    view.lack(criteria).map_or(cards.clone(), |lack| format!("{lack}; {cards}"))
}

fn shortage_of_cards(view: &HostView, criteria: Criteria) -> String {
    if criteria.needs.gpus == 0 {
        return format!("{} free for jobs without a GPU", count(view.cores_to_give() as usize, "core"));
    }
    if view.cards.is_empty() {
        return "has no GPU".into();
    }
    if let Some(id) =
        criteria.needs.gpu_ids.iter().find(|&&id| view.cards.iter().all(|card| card.gpu.index != id))
    {
        return format!("has no GPU {id}");
    }
    let mut groups: Vec<(String, Vec<String>)> = Vec::new();
    for card in &view.cards {
        // Pre-emptible jobs would give way, so what else keeps the job off their card is the real reason.
        let behind_victims = card.without_preemptible().filter(|_| !criteria.needs.preemptible);
        let why =
            match behind_victims.and_then(|card| card.obstacle(criteria)).or_else(|| card.obstacle(criteria))
            {
                Some(Obstacle::OtherModel) => format!("another model, {}", card.gpu.model()),
                Some(obstacle) => card.describe(&obstacle),
                None => continue,
            };
        match groups.iter_mut().find(|(known, _)| *known == why) {
            Some((_, indices)) => indices.push(card.gpu.label()),
            None => groups.push((why, vec![card.gpu.label()])),
        }
    }
    let total = view.cards.len();
    let free = total - groups.iter().map(|(_, indices)| indices.len()).sum::<usize>();
    let reasons = groups.iter().map(|(why, indices)| match indices.len() {
        all if all == total => why.clone(),
        1 => format!("GPU {} {why}", indices[0]),
        _ => format!("GPUs {} {why}", indices.join(",")),
    });
    let reasons = reasons.collect::<Vec<_>>().join("; ");
    let is_split = free >= criteria.needs.gpus as usize
        && view.most_of_one_vendor(|card| card.obstacle(criteria).is_none()) < criteria.needs.gpus as usize;
    let of_whom = if is_split { ", of two vendors" } else { "" };
    let separator = if reasons.is_empty() { "" } else { ": " };
    format!("{free} of {total} free{of_whom}{separator}{reasons}")
}

fn roughly(seconds: u64) -> String {
    match seconds.div_ceil(60) {
        minutes @ ..120 => format!("{minutes}m"),
        minutes @ ..2880 => format!("{}h", minutes / 60),
        minutes => format!("{}d", minutes / 1440),
    }
}

fn short_of(has_mb: u64, how: &str, needed_mb: u64) -> String {
    let (has, needed) = (gigabytes(has_mb), gigabytes(needed_mb));
    if has == needed {
        return format!("{has_mb} MB {how} and {needed_mb} MB needed");
    }
    format!("{has} {how} and {needed} needed")
}

fn short_id(job_id: &str) -> &str {
    job_id.rsplit('_').next().unwrap_or(job_id)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::{held, host};
    use crate::{Needs, Rules};

    fn explain(view: &HostView, needs: Needs) -> String {
        shortage(view, Criteria::new(&needs, &Rules::default()))
    }

    #[test]
    fn cards_with_one_reason_are_named_together() {
        let mut view = host(&[24_000; 4]);
        view.cards[0].hold = Some(held("ana"));
        view.cards[1].hold = Some(held("ana"));
        view.cards[3].gpu.fault = Some("the GPU is lost".into());
        assert_eq!(
            explain(&view, Needs::default()),
            "1 of 4 free: GPUs 0,1 running ana's job 51be03aa; GPU 3 fault: the GPU is lost"
        );
    }

    #[test]
    fn sizes_that_round_alike_are_given_in_megabytes() {
        let needs = Needs { min_free_mem_mb: Some(24 * 1024), ..Needs::default() };
        assert_eq!(
            explain(&host(&[24_564]), needs),
            "0 of 1 free: too small, 24564 MB at most and 24576 MB needed"
        );
    }
}
