//! The processes that KFD lists.

use super::sysfs::Sysfs;
use crate::probe::reading::{Kind, SeenProcess};

const FOLDER: &str = "sys/class/kfd/kfd/proc";
/// ROCm takes a little memory on every card as it starts, also on those that a program will not use.
const START_UP_MB: u64 = 16;

pub(super) struct Processes<'a> {
    sysfs: &'a Sysfs,
    /// Each pid, with the `gpu_id` of each of its queues.
    queues: Vec<(u32, Vec<u64>)>,
}

impl<'a> Processes<'a> {
    /// `None` if the kernel does not tell.
    pub fn read(sysfs: &'a Sysfs) -> Option<Processes<'a>> {
        let with_queues = |pid| {
            let queues = sysfs.numbered(&format!("{FOLDER}/{pid}/queues")).into_iter().flatten();
            (
                pid,
                queues
                    .filter_map(|queue| sysfs.number(&format!("{FOLDER}/{pid}/queues/{queue}/gpuid")))
                    .collect(),
            )
        };
        Some(Processes { sysfs, queues: sysfs.numbered(FOLDER)?.into_iter().map(with_queues).collect() })
    }

    pub fn on(&self, gpu_id: u64) -> Vec<SeenProcess> {
        let if_there = |(pid, queues): &(u32, Vec<u64>)| {
            let memory_mb =
                self.sysfs.number(&format!("{FOLDER}/{pid}/vram_{gpu_id}")).map(|bytes| bytes >> 20);
            let process = SeenProcess { pid: *pid, kind: Kind::Compute, program: None, memory_mb };
            (queues.contains(&gpu_id) || memory_mb > Some(START_UP_MB)).then_some(process)
        };
        self.queues.iter().filter_map(if_there).collect()
    }
}
