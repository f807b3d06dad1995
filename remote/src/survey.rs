//! This host as a launcher needs to see it: the probe's report joined with the locks.

use gpudibs_locks::capacity::MemoryReading;
use gpudibs_locks::machine_wide::MachineLocks;
use gpudibs_locks::{CardLocks, LockName, Locks};
use gpudibs_policy::{Arch, Card, Gpu, Hold, HostView, MachineLoad, ProbeReport};
use gpudibs_pool::{Pool, Timestamp, WithPath};
use gpudibs_protocol::HostFault;
use nix::unistd::SysconfVar;
use procfs::{Current, LoadAverage, Meminfo};

use crate::diskless;
use crate::probe::Prober;

pub fn of_gpus(pool: &Pool, prober: &Prober) -> Result<HostView, HostFault> {
    let probed_at = Timestamp::now();
    let report = prober.probe()?;
    let view = join(pool, prober.host, &report, probed_at, CardLocks::read)?;
    let is_taken =
        |gpu: &Gpu| view.cards.iter().any(|card| card.gpu.uuid == gpu.uuid && card.is_locked_in_doubt);
    let view = if diskless::remove_locks_of_earlier_boot(pool, &report, is_taken)? {
        join(pool, prober.host, &report, probed_at, CardLocks::read)?
    } else {
        view
    };
    with_promises(view, &Locks::open_own(pool)?)
}

pub fn of_cores(pool: &Pool) -> Result<HostView, HostFault> {
    let locks = Locks::open(pool)?;
    with_promises(HostView { free_cores: free_cores(&locks), ..blank_view() }, &locks)
}

/// This host, before anything has been read.
pub(crate) fn blank_view() -> HostView {
    HostView { arch: Some(Arch::own()), ..HostView::default() }
}

fn with_promises(mut view: HostView, locks: &Locks) -> Result<HostView, HostFault> {
    let promises = locks.promises()?;
    promises.mark(&mut view, &MemoryReading::now(promises.has_jobs()));
    Ok(view)
}

/// Joins a probe with what `read` finds of each card's locks.
pub(crate) fn join(
    pool: &Pool,
    host: &str,
    report: &ProbeReport,
    probed_at: Timestamp,
    read: fn(&Locks, &LockName) -> CardLocks,
) -> gpudibs_pool::Result<HostView> {
    let (locks, excluded) = (Locks::open_own(pool)?, pool.settings.host(host).exclude_gpus);
    let machine_wide = MachineLocks::of(pool).with_path("read", pool.path())?;
    let card = |gpu: &Gpu| {
        let card = read(&locks, &LockName::gpu(&gpu.uuid)?).card(gpu.clone(), &excluded, probed_at);
        let is_elsewhere = !card.is_taken()
            && machine_wide.as_ref().is_some_and(|locks| locks.is_held_by_another_pool(&gpu.uuid));
        Some(if is_elsewhere { Card { hold: Some(hold_of_another_pool()), ..card } } else { card })
    };
    let cards = report.gpus.iter().filter_map(card).collect();
    Ok(HostView { cards, machine: report.machine.or_else(machine_load), ..blank_view() })
}

pub(crate) fn machine_load() -> Option<MachineLoad> {
    let (load, memory) = (LoadAverage::current().ok()?, Meminfo::current().ok()?);
    Some(MachineLoad {
        // The load average is the whole machine's, whatever this process may use of it.
        cores: nix::unistd::sysconf(SysconfVar::_NPROCESSORS_ONLN).ok()??.try_into().ok()?,
        cpu_load: (f64::from(load.one) * 100.0).round() / 100.0,
        memory_total_mb: memory.mem_total >> 20,
        memory_used_mb: memory.mem_total.saturating_sub(memory.mem_available?) >> 20,
    })
}

pub fn free_cores(locks: &Locks) -> u32 {
    LockName::cores().filter(|name| locks.read_live(name).is_none()).count() as u32
}

pub fn hold_of_another_pool() -> Hold {
    Hold::Refused { why: "held by a job of another pool on this machine".into() }
}
