//! Jobs that go together on one card.
//!
//! A job allocates late, so what it was promised counts until it uses more.

use crate::{Card, Criteria, GpuProcess, Obstacle, Sharer};

impl Card {
    /// The memory that the sharer's processes use, as far as the driver tells.
    pub fn used_by(&self, sharer: &Sharer) -> u64 {
        let own = self.gpu.processes.iter().filter(|process| sharer.pids.contains(&process.pid));
        own.filter_map(|process| process.memory_used_mb).fold(0, u64::saturating_add)
    }

    /// The largest share that could still be promised to the asker, and whether another job may come at all.
    pub fn room(&self, criteria: Criteria) -> (u64, bool) {
        let (gpu, rules) = (&self.gpu, &criteria.rules.sharing);
        let promised = self.sharers.iter().map(|sharer| sharer.share_mb.max(self.used_by(sharer)));
        // A process whose user can be seen can be traced, so one that leads to no sharer is nobody's.
        let is_foreign = |it: &&GpuProcess| {
            it.user.is_some() && self.sharers.iter().all(|sharer| !sharer.pids.contains(&it.pid))
        };
        let foreign = gpu.processes.iter().filter(is_foreign).filter_map(|process| process.memory_used_mb);
        // Other memory is taken to be within the promises, as far as those go.
        let taken =
            promised.chain(foreign).fold(0, u64::saturating_add).max(gpu.compute_memory_mb().unwrap_or(0));
        let (booked_mb, booked_jobs) = self.shares_booked_by_others(criteria);
        let kept = [taken, booked_mb, gpu.graphics_memory_mb.unwrap_or(0), rules.reserve_mb];
        let left = kept.into_iter().fold(gpu.emptied().memory_free_mb.unwrap_or(0), u64::saturating_sub);
        (left, self.sharers.len() + booked_jobs < rules.jobs_per_gpu as usize)
    }

    /// Sharing and exclusive jobs never mix.
    pub(crate) fn crowding(&self, criteria: Criteria) -> Option<Obstacle> {
        let jobs = self.sharers.len();
        let Some(needed_mb) = criteria.needs.share_mb else {
            return (jobs > 0).then_some(Obstacle::Shared { jobs });
        };
        match self.room(criteria) {
            (_, false) => Some(Obstacle::Shared { jobs }),
            (left_mb, _) => (left_mb < needed_mb).then_some(Obstacle::NoRoom { left_mb, needed_mb }),
        }
    }

    /// The users of the processes that are surely no sharer's.
    pub fn intruders(&self) -> Vec<String> {
        let is_theirs =
            |pid, user: &String| self.sharers.iter().any(|it| it.pids.contains(&pid) || it.user == *user);
        let processes = self.gpu.processes.iter();
        let mut users: Vec<String> = processes
            .filter_map(|process| process.user.clone().filter(|user| !is_theirs(process.pid, user)))
            .collect();
        users.sort();
        users.dedup();
        users
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::card;
    use crate::{Needs, Rules};

    const GB: u64 = 1024;

    /// A card of 24 GB with these shares and what each uses, and memory of unknown origin.
    fn shared(shares: &[(u64, u64)], untraced: u64) -> Card {
        let mut card = card(0, 24 * GB);
        for (pid, &(share, used)) in (1..).zip(shares) {
            let user = "user1".to_owned();
            card.gpu.processes.push(GpuProcess {
                pid,
                user: Some(user.clone()),
                memory_used_mb: Some(used * GB),
            });
            card.sharers.push(Sharer {
                job_id: "j".into(),
                user,
                share_mb: share * GB,
                ends_by: None,
                pids: vec![pid],
            });
        }
        let used = (shares.iter().map(|(_, used)| used).sum::<u64>() + untraced) * GB;
        (card.gpu.memory_used_mb, card.gpu.memory_free_mb) = (Some(used), Some(24 * GB - used));
        card.gpu.utilization_gpu = Some(if shares.is_empty() { 0 } else { 100 });
        card
    }

    fn obstacle(card: &Card, share: Option<u64>) -> Option<Obstacle> {
        let needs = Needs { share_mb: share.map(|gb| gb * GB), ..Needs::default() };
        card.obstacle(Criteria::new(&needs, &Rules::default()))
    }

    #[test]
    fn the_larger_of_promise_and_use_counts_and_a_reserve_stays() {
        let largest = |card: Card| (1..=24).rfind(|&gb| obstacle(&card, Some(gb)).is_none());
        assert_eq!(largest(shared(&[], 0)), Some(23));
        assert_eq!(largest(shared(&[(10, 0), (10, 0)], 0)), Some(3));
        assert_eq!(largest(shared(&[(4, 9), (10, 0)], 0)), Some(4));
        assert_eq!(largest(shared(&[(4, 0), (4, 0)], 6)), Some(15));
        assert_eq!(largest(shared(&[(4, 0), (4, 0)], 20)), Some(3));
        let mut with_stranger = shared(&[(10, 0), (0, 12)], 0);
        with_stranger.sharers.pop();
        assert_eq!(largest(with_stranger), Some(1));
        assert_eq!(largest(shared(&[(1, 0); 4], 0)), None);
    }

    #[test]
    fn neither_an_exclusive_job_nor_an_outsider_nor_an_exclusive_mode_goes_with_sharers() {
        let mut card = shared(&[(2, 1)], 0);
        assert_eq!(obstacle(&card, None), Some(Obstacle::Shared { jobs: 1 }));
        card.gpu.processes.push(GpuProcess { pid: 9, user: Some("user2".into()), memory_used_mb: None });
        assert_eq!(obstacle(&card, Some(2)), Some(Obstacle::Processes { users: vec!["user2".into()] }));
        card.gpu.exclusive_process = true;
        assert_eq!(obstacle(&card, Some(2)), Some(Obstacle::ExclusiveMode));
    }
}
