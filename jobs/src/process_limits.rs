//! The resource limits, niceness and cores of the process that submits a job, which the job is given.

use std::collections::BTreeMap;

use gpudibs_locks::capacity;
use gpudibs_pool::{account, variables};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use rustix::process::{getpriority_process, setpriority_process};
use serde::{Deserialize, Serialize};

/// The resources to pass on, each with whether its limit protects the machine on which it was set. A login node's limit
/// on processor time or memory must not end a job on another machine, so there such a limit is only ever raised.
const RESOURCES: [(&str, Resource, bool); 9] = [
    ("core", Resource::RLIMIT_CORE, false),
    ("fsize", Resource::RLIMIT_FSIZE, false),
    ("nofile", Resource::RLIMIT_NOFILE, false),
    ("stack", Resource::RLIMIT_STACK, false),
    ("as", Resource::RLIMIT_AS, true),
    ("cpu", Resource::RLIMIT_CPU, true),
    ("data", Resource::RLIMIT_DATA, true),
    ("memlock", Resource::RLIMIT_MEMLOCK, true),
    ("nproc", Resource::RLIMIT_NPROC, true),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessLimits {
    host_name: String,
    nice: i32,
    /// The first and the last of each run of cores.
    cores: Vec<(usize, usize)>,
    /// The soft and the hard limit, with `None` for no limit. A resource that has neither is left out.
    resources: BTreeMap<String, (Option<u64>, Option<u64>)>,
}

impl ProcessLimits {
    pub fn of_myself() -> ProcessLimits {
        let finite = |limit| (limit != RLIM_INFINITY).then_some(limit);
        let limits = RESOURCES.iter().filter_map(|(name, resource, _)| {
            let (soft, hard) = getrlimit(*resource).ok()?;
            finite(soft).map(|soft| (name.to_string(), (Some(soft), finite(hard))))
        });
        let mask = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        // The processors of a pinned job are its own, and no choice for the jobs that it submits.
        let cores = match variables::path(variables::CPUS) {
            Some(_) => capacity::cpus().to_vec(),
            None => Vec::from_iter((0..CpuSet::count()).filter(|&core| mask.is_set(core) == Ok(true))),
        };
        ProcessLimits {
            host_name: account::host_name(),
            nice: getpriority_process(None).unwrap_or_default(),
            cores: cores.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run[run.len() - 1])).collect(),
            resources: limits.collect(),
        }
    }

    fn of_resource(&self, name: &str) -> (u64, u64) {
        let (soft, hard) = self.resources.get(name).copied().unwrap_or_default();
        (soft.unwrap_or(RLIM_INFINITY), hard.unwrap_or(RLIM_INFINITY))
    }

    /// Whether a process with these limits can give its child `other`. Only root can raise a hard limit, or become less
    /// nice.
    pub fn can_give(&self, other: &ProcessLimits) -> bool {
        self.nice <= other.nice
            && RESOURCES.iter().all(|(name, ..)| self.of_resource(name).1 >= other.of_resource(name).1)
    }

    /// Applies the limits to this process, as far as the host allows. Under Slurm, the cores stay Slurm's choice.
    pub fn apply(&self, is_in_slurm: bool) {
        let is_same_machine = self.host_name == account::host_name();
        for (name, resource, guards_machine) in RESOURCES {
            let (Ok((own_soft, own_hard)), (soft, hard)) = (getrlimit(resource), self.of_resource(name))
            else {
                continue;
            };
            let hard = if is_same_machine { hard.min(own_hard) } else { own_hard };
            let soft = if guards_machine && !is_same_machine { soft.max(own_soft) } else { soft };
            // A limit that the host refuses stays as it is.
            let _ = setrlimit(resource, soft.min(hard), hard);
        }
        // Only root can become less nice. If the host refuses, the job runs with this process's niceness.
        let _ = setpriority_process(None, self.nice);

        if is_same_machine && !is_in_slurm {
            // The cores may be outside this process's cpuset. The job then keeps the cores that it has.
            let _ =
                capacity::pin_to(&Vec::from_iter(self.cores.iter().flat_map(|&(first, last)| first..=last)));
        }
    }
}
