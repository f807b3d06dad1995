//! What a driver said of the cards, and how that becomes a probe's report.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use gpudibs_locks::LockName;
use gpudibs_policy::{Gpu, GpuProcess, ProbeReport, Version};
use gpudibs_pool::account;

/// Programs of a desktop that the driver lists as both compute and graphics.
const DESKTOP: [&str; 17] = [
    "Xorg",
    "Xwayland",
    "gnome-",
    "kwin",
    "plasmashell",
    "cosmic-",
    "nautilus",
    "xdg-desktop-por",
    "snapd-desktop",
    "chrome",
    "chromium",
    "firefox",
    "msedge",
    "brave",
    "code",
    "slack",
    "nxnode",
];
/// Any other program that is listed as both, and holds less than this, only draws with the GPU. CUDA's context
/// alone takes more.
const DRAWING_MB: u64 = 100;

/// The kernel cuts a program's name to 15 bytes.
const MPS_SERVER: &str = "nvidia-cuda-mps";
/// Chips that have no memory of their own.
const UNIFIED_MEMORY: [&str; 4] = ["GB10", "Thor", "Orin", "Tegra"];

/// Chips whose memory Linux manages, as a NUMA node. What a process has left counts as used until another needs it.
const NUMA_MEMORY: [&str; 3] = ["GH200", "GB200", "GB300"];

/// Up to this much is in use on such a chip with nothing left over.
const AT_REST_MB: u64 = 256;

/// Why a card must not be used. Lifetime counts of memory errors are no fault.
pub(super) mod fault {
    pub const LOST: &str = "the GPU is lost";
    pub const RECOVERY: &str = "the driver asks for a reset or a reboot";
    pub const ROW_REMAP: &str = "a memory row could not be remapped";
    pub const PROHIBITED: &str = "its compute mode is Prohibited";
}

#[derive(Debug, Default)]
pub struct Readings {
    pub driver_version: Option<String>,
    pub cuda_version: Option<Version>,
    pub cards: Vec<Reading>,
    /// The driver knows of cards that it did not list.
    pub incomplete: bool,
}

#[derive(Debug, Default)]
pub struct Reading {
    /// Everything but the processes.
    pub gpu: Gpu,
    /// `None` if the driver does not tell.
    pub processes: Option<Vec<SeenProcess>>,
    /// The card's MIG slices. Those whose UUID is not known are left out of the report.
    pub slices: Vec<Reading>,
}

#[derive(Debug)]
pub struct SeenProcess {
    pub pid: u32,
    pub kind: Kind,
    pub program: Option<String>,
    pub memory_mb: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Compute,
    Graphics,
    Both,
}

impl SeenProcess {
    fn is_named(&self, start: &str) -> bool {
        let path = self.program.as_deref().and_then(|program| program.split(' ').next());
        path.and_then(|path| path.rsplit('/').next()).is_some_and(|name| name.starts_with(start))
    }

    /// Whether the process counts as using the card. An MPS server does not, since its clients are listed separately.
    fn makes_card_busy(&self) -> bool {
        match self.kind {
            Kind::Graphics => false,
            Kind::Compute => !self.is_named(MPS_SERVER),
            Kind::Both => {
                self.memory_mb.is_none_or(|mb| mb >= DRAWING_MB)
                    && !DESKTOP.iter().any(|name| self.is_named(name))
            }
        }
    }
}

impl Reading {
    /// A card that could not be read at all.
    pub fn failed(index: u32, why: String) -> Reading {
        Reading { gpu: Gpu { index, fault: Some(why), ..Gpu::default() }, ..Reading::default() }
    }

    /// The card, and then its slices, which share its faults.
    fn into_gpus(mut self) -> impl Iterator<Item = Gpu> {
        let Gpu { index, fault, compute_capability, .. } = self.gpu.clone();
        let slices = std::mem::take(&mut self.slices)
            .into_iter()
            .filter(|slice| LockName::gpu(&slice.gpu.uuid).is_some());
        let of_card = move |slice: Gpu| Gpu {
            index,
            compute_capability,
            fault: slice.fault.clone().or(fault.clone()),
            ..slice
        };
        [self.into_gpu()].into_iter().chain(slices.map(Reading::into_gpu).map(of_card))
    }

    pub fn into_gpu(self) -> Gpu {
        let mut gpu = self.gpu;
        if gpu.uuid.is_empty() {
            gpu.uuid = format!("unknown-{}", gpu.index);
            gpu.fault.get_or_insert("its UUID cannot be read".into());
        }
        if gpu.mig {
            gpu.fault.get_or_insert("in MIG mode".into());
        }
        if let Some(seen) = &self.processes {
            let (busy, others): (Vec<_>, Vec<_>) = seen.iter().partition(|process| process.makes_card_busy());
            gpu.process_count = Some(busy.len() as u64);
            gpu.processes = busy
                .iter()
                .map(|process| GpuProcess {
                    pid: process.pid,
                    user: owner(process.pid),
                    memory_used_mb: process.memory_mb,
                })
                .collect();
            gpu.graphics_memory_mb =
                others.iter().filter_map(|process| process.memory_mb).reduce(u64::saturating_add);
        }
        let is_one_of = |chips: &[&str]| {
            gpu.name.as_deref().is_some_and(|name| name.split(' ').any(|word| chips.contains(&word)))
        };
        if is_one_of(&UNIFIED_MEMORY) && gpu.memory_total_mb.is_none() && gpu.fault.is_none() {
            use_machine_memory(&mut gpu);
        } else if is_one_of(&NUMA_MEMORY)
            && gpu.process_count == Some(0)
            && gpu.compute_memory_mb() > Some(AT_REST_MB)
        {
            let used_mb = gpu.graphics_memory_mb.unwrap_or(0);
            (gpu.memory_used_mb, gpu.memory_free_mb) =
                (Some(used_mb), gpu.ceiling_mb().map(|mb| mb.saturating_sub(used_mb)));
        }
        gpu
    }
}

impl Readings {
    pub fn into_report(self) -> ProbeReport {
        let server_seen = self
            .cards
            .iter()
            .flat_map(|card| card.processes.iter().flatten())
            .any(|process| process.is_named(MPS_SERVER));
        ProbeReport {
            // An MPS server numbers the cards in its own way.
            indices_unreliable: self.incomplete
                || server_seen
                || Path::new("/tmp/nvidia-mps/control").exists(),
            driver_version: self.driver_version,
            machine: None,
            gpus: self
                .cards
                .into_iter()
                .flat_map(Reading::into_gpus)
                .map(|gpu| Gpu { cuda_version: self.cuda_version, ..gpu })
                .collect(),
        }
    }
}

/// What the system itself uses must not make the card look busy, so only processes count as use.
fn use_machine_memory(gpu: &mut Gpu) {
    use procfs::Current;
    if let Ok(memory) = procfs::Meminfo::current() {
        gpu.memory_total_mb = Some(memory.mem_total >> 20);
        gpu.memory_free_mb = memory.mem_available.map(|bytes| bytes >> 20);
        gpu.memory_used_mb = Some(
            gpu.processes
                .iter()
                .filter_map(|process| process.memory_used_mb)
                .chain(gpu.graphics_memory_mb)
                .sum(),
        );
    }
}

fn owner(pid: u32) -> Option<String> {
    Some(account::name_of(std::fs::metadata(format!("/proc/{pid}")).ok()?.uid()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card_with(processes: &[(Kind, &str)]) -> Reading {
        let seen = |&(kind, program): &(Kind, &str)| SeenProcess {
            pid: std::process::id(),
            kind,
            program: Some(program.into()),
            memory_mb: Some(100),
        };
        Reading {
            slices: Vec::new(),
            gpu: Gpu { uuid: "GPU-a".into(), ..Gpu::default() },
            processes: Some(processes.iter().map(seen).collect()),
        }
    }

    #[test]
    fn a_desktop_and_an_idle_mps_server_are_not_compute_processes() {
        let card = card_with(&[
            (Kind::Graphics, "game"),
            (Kind::Both, "/opt/chrome --type=gpu /x"),
            (Kind::Compute, "nvidia-cuda-mps-server"),
        ]);
        let report = Readings { cards: vec![card], ..Readings::default() }.into_report();
        assert_eq!((report.gpus[0].process_count, report.gpus[0].graphics_memory_mb), (Some(0), Some(300)));
        assert!(report.indices_unreliable);
    }

    #[test]
    fn a_simulator_that_also_renders_is_a_compute_process_with_an_owner() {
        let gpu = card_with(&[(Kind::Both, "python3")]).into_gpu();
        assert_eq!((gpu.process_count, gpu.processes[0].user.clone()), (Some(1), Some(account::my_name())));
    }

    #[test]
    fn only_a_chip_without_memory_of_its_own_reports_the_machines() {
        let named = |name: &str| {
            let mut card = card_with(&[]);
            card.gpu.name = Some(name.into());
            card.into_gpu()
        };
        assert!(named("NVIDIA GB10").memory_free_mb.is_some_and(|mb| mb > 0));
        assert_eq!(named("NVIDIA GB10").memory_used_mb, Some(0));
        assert_eq!(named("GeForce GT 730").memory_total_mb, None);
    }
}
