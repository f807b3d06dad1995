//! This host as a launcher needs to see it: the probe's report joined with the locks.

use gpudibs_locks::machine_wide::MachineLocks;
use gpudibs_locks::{Booking, Found, LINGER, Life, Lock, LockName, Locks};
use gpudibs_policy::{Booked, Card, Gpu, Hold, HostView, MachineLoad, Report, Sharer};
use gpudibs_pool::{Pool, Timestamp, WithPath};
use nix::unistd::SysconfVar;
use procfs::{Current, LoadAverage, Meminfo};

use crate::diskless;
use crate::probe::{ProbeError, Prober};

#[derive(Debug, thiserror::Error)]
pub enum SurveyError {
    #[error(transparent)]
    Probe(#[from] ProbeError),
    #[error(transparent)]
    Pool(#[from] gpudibs_pool::Error),
}

pub fn of_gpus(pool: &Pool, prober: &Prober) -> Result<HostView, SurveyError> {
    let probed_at = Timestamp::now();
    let report = prober.probe()?;
    let view = join(pool, prober.host, &report, probed_at)?;
    let is_taken =
        |gpu: &Gpu| view.cards.iter().any(|card| card.gpu.uuid == gpu.uuid && card.is_locked_in_doubt);
    Ok(if diskless::sweep_if_any(pool, &report, is_taken)? {
        join(pool, prober.host, &report, probed_at)?
    } else {
        view
    })
}

pub fn of_cores(pool: &Pool) -> Result<HostView, SurveyError> {
    Ok(HostView { cards: Vec::new(), free_cores: free_cores(&Locks::open(pool)?), machine: None })
}

pub(crate) fn join(
    pool: &Pool,
    host: &str,
    report: &Report,
    probed_at: Timestamp,
) -> gpudibs_pool::Result<HostView> {
    let (locks, excluded) = (Locks::open(pool)?, pool.settings.host(host).exclude_gpus);
    let machine_wide = MachineLocks::of(pool).with_path("read", pool.path())?;
    let card = |gpu: &Gpu| {
        let card = Slot::read(&locks, &LockName::gpu(&gpu.uuid)?).card(gpu.clone(), &excluded, probed_at);
        let is_elsewhere = !card.is_taken()
            && machine_wide.as_ref().is_some_and(|locks| locks.is_held_by_another_pool(&gpu.uuid));
        Some(if is_elsewhere { Card { hold: Some(hold_of_another_pool()), ..card } } else { card })
    };
    let cards = report.gpus.iter().filter_map(card).collect();
    Ok(HostView { cards, free_cores: 0, machine: report.machine.or_else(machine_load) })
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

/// What the pool says of one card or core.
#[derive(Default)]
pub struct Slot {
    pub lock: Option<Found>,
    pub sharers: Vec<Found>,
    /// Each with when it ends or lapses.
    pub bookings: Vec<(Booking, Timestamp)>,
    /// Why its bookings cannot be read.
    pub damage: Option<String>,
    pub released_at: Option<Timestamp>,
}

impl Slot {
    pub fn read(locks: &Locks, name: &LockName) -> Slot {
        let mut slot = Slot { lock: locks.read(name), ..Slot::default() };
        if name.gpu_uuid().is_none() {
            return slot;
        }
        if slot.lock.as_ref().is_none_or(|lock| lock.life() == Life::Dead) {
            slot.sharers = locks.sharers(name).into_iter().map(|(_, found)| found).collect();
            slot.released_at = slot.lock.is_none().then(|| locks.released_at(name)).flatten();
        }
        match locks.bookings(name) {
            Ok(bookings) => slot.bookings = bookings,
            Err(error) => slot.damage = Some(error.to_string()),
        }
        slot
    }

    /// Dead or alive.
    pub fn locks(&self) -> impl Iterator<Item = &Found> {
        self.lock.iter().chain(&self.sharers)
    }

    /// `probed_at` is when the probe began: a slow one must not outlast the waiver on a released card.
    pub fn card(&self, gpu: Gpu, excluded: &[u32], probed_at: Timestamp) -> Card {
        let mut card = Card {
            hold: self.damage.clone().map(|why| Hold::Unreadable { why }),
            bookings: self
                .bookings
                .iter()
                .filter(|(_, end)| *end > Timestamp::now())
                .map(|(it, _)| booked(it))
                .collect(),
            just_released: self.released_at.is_some_and(|time| probed_at.since(time) < LINGER),
            excluded: excluded.contains(&gpu.index),
            is_locked_in_doubt: self.locks().any(|found| found.life() == Life::InDoubt),
            gpu,
            ..Card::default()
        };
        for found in self.locks().filter(|found| found.life() != Life::Dead) {
            match found {
                Found::Lock(lock) if lock.share_mb.is_some() => card.sharers.push(sharer(lock, &card.gpu)),
                _ => card.hold = Some(hold(found)),
            }
        }
        card
    }
}

pub fn booked(booking: &Booking) -> Booked {
    let time = booking.starts_at.micros()..booking.ends_at.micros();
    Booked { user: booking.user.clone(), time, share_mb: booking.share_mb }
}

fn sharer(lock: &Lock, gpu: &Gpu) -> Sharer {
    Sharer {
        job_id: lock.job_id.clone(),
        user: lock.user.clone(),
        share_mb: lock.share_mb.unwrap_or_default(),
        ends_by: lock.ends_by.map(Timestamp::micros),
        pids: gpu
            .processes
            .iter()
            .map(|process| process.pid)
            .filter(|&pid| lock.holder.has_process(pid))
            .collect(),
    }
}

pub fn free_cores(locks: &Locks) -> u32 {
    LockName::cores().filter(|name| locks.read_live(name).is_none()).count() as u32
}

pub fn hold(found: &Found) -> Hold {
    match found {
        Found::Lock(lock) => Hold::Job {
            job_id: lock.job_id.clone(),
            user: lock.user.clone(),
            ends_by: lock.ends_by.map(Timestamp::micros),
        },
        Found::Unreadable(error) => Hold::Unreadable { why: error.to_string() },
    }
}

pub fn hold_of_another_pool() -> Hold {
    Hold::Refused { why: "held by a job of another pool on this machine".into() }
}
