//! What a runner believes about its machine's processors, memory and pre-emptible jobs.
//!
//! The memory in use changes all the time, and each change of the view makes the runner plan anew. So a new reading is
//! taken only if it differs by much, or decides otherwise for one of the user's jobs.

use gpudibs_locks::capacity::MemoryReading;
use gpudibs_locks::{Locks, Promises};
use gpudibs_policy::HostView;
use gpudibs_pool::{Pool, Result, account};

/// A reading differs by much if it differs by this part of all memory.
const MUCH: u64 = 20;

#[derive(Default)]
pub struct MachineResources {
    /// Only this machine changes its promises, so they are read once, and again when inotify says so.
    promises: Option<Promises>,
    memory: Option<MemoryReading>,
}

impl MachineResources {
    pub fn forget(&mut self) {
        *self = MachineResources::default();
    }

    pub fn forget_memory(&mut self) {
        self.memory = None;
    }

    pub fn read(&mut self, pool: &Pool) -> Result<&Promises> {
        let promises = self.promises.take().map_or_else(|| Locks::open_own(pool)?.promises(), Ok)?;
        Ok(self.promises.insert(promises))
    }

    /// Whether one of this user's jobs has asked others to give way.
    pub fn has_own_request(&self) -> bool {
        let requests = self.promises.iter().flat_map(|promises| promises.standing().requests);
        requests.map(|request| request.asked.user).any(|user| user == account::my_name())
    }

    pub fn has_promise_to(&self, job_id: &str) -> bool {
        self.promises.iter().flat_map(|promises| &promises.jobs).any(|job| job.job_id == job_id)
    }

    /// Adds all that to the view. `wanted_mb` is what the user's jobs need of memory, if any of them could start.
    pub fn mark(&mut self, pool: &Pool, view: &mut HostView, wanted_mb: Option<&[u64]>) -> Result<()> {
        let promises = self.read(pool)?.clone();
        let read = || MemoryReading::now(promises.has_jobs());
        let spare_mb = |memory: &MemoryReading| {
            let mut view = HostView::default();
            promises.mark(&mut view, memory);
            let spare_mb = |view: &HostView| view.resources.map_or(0, |it| it.spare_memory_mb.max(0) as u64);
            [spare_mb(&view), spare_mb(&view.without_preemptible())]
        };
        if let Some((old, wanted_mb)) = self.memory.as_mut().zip(wanted_mb) {
            let new = read();
            let matters = |(before, now): (u64, u64)| {
                before.abs_diff(now) > new.total_mb / MUCH
                    || wanted_mb.iter().any(|&mb| (mb <= before) != (mb <= now))
            };
            if spare_mb(old).into_iter().zip(spare_mb(&new)).any(matters) {
                *old = new;
            }
        }
        promises.mark(view, self.memory.get_or_insert_with(read));
        Ok(())
    }
}
