//! Which processors a job with `--cpus` is pinned to.

use gpudibs_locks::{Promises, capacity};
use gpudibs_policy::Gpu;

/// So many of the processors that no job has been promised.
pub fn choose(count: u32, gpus: &[Gpu], promises: &Promises) -> Vec<usize> {
    if count == 0 {
        return Vec::new();
    }
    let is_promised = |cpu: &usize| promises.jobs.iter().any(|job| job.cpus.contains(cpu));
    let free = capacity::cpus().iter().copied().filter(|cpu| !is_promised(cpu)).collect();
    let near_card = |gpu: &Gpu| {
        let bus_id = gpu.pci_path.as_deref()?.rsplit('/').next()?;
        Some(read_list(&format!("/sys/bus/pci/devices/{bus_id}/local_cpulist")))
    };
    let core_of = |cpu| {
        let threads = read_list(&format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        threads.first().copied().unwrap_or(cpu)
    };
    best(free, count as usize, &Vec::from_iter(gpus.iter().filter_map(near_card).flatten()), core_of)
}

/// Those near the job's cards come first. The threads of one core go together, so that two jobs do not share a core.
fn best(mut free: Vec<usize>, count: usize, near: &[usize], core_of: impl Fn(usize) -> usize) -> Vec<usize> {
    free.sort_by_cached_key(|&cpu| (!near.contains(&cpu), core_of(cpu), cpu));
    free.truncate(count);
    free.sort();
    free
}

/// Reads a list such as `0-15,32-47`. A host that does not say has an empty one.
fn read_list(path: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    std::fs::read_to_string(path).unwrap_or_default().trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_cores_near_the_cards_come_first() {
        // Two sockets of two cores. Thread N and thread N + 4 are one core.
        let best = |free: &[usize], count| best(free.to_vec(), count, &[2, 3, 6, 7], |cpu| cpu % 4);
        assert_eq!(best(&[0, 1, 2, 3, 4, 5, 6, 7], 2), [2, 6]);
        assert_eq!(best(&[0, 1, 3, 4, 5, 7], 4), [0, 3, 4, 7]);
    }
}
