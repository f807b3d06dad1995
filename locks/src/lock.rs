//! Lock files: what they hold, and reading them. Taking and releasing them is in `taking.rs`.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use gpudibs_policy::{Hold, HostView};
use gpudibs_pool::{Dir, Error, Pool, Result, Timestamp, record};
use serde::{Deserialize, Serialize};

use crate::name::BOOKINGS;
use crate::{Holder, Life, LockName};

/// How long a card's utilisation reading may still be its last job's.
pub const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    pub job_id: String,
    pub user: String,
    pub host: String,
    pub gpu_index: Option<u32>,
    pub gpu_uuid: Option<String>,
    pub token: String,
    pub holder: Holder,
    pub locked_at: Timestamp,
    /// When the job's time limit is up.
    pub ends_by: Option<Timestamp>,
    /// What a sharer has been promised.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share_mb: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub preemptible: bool,
}

/// The lock of a pre-emptible job has this mode, so that fair share can leave it out without opening it.
const PREEMPTIBLE_MODE: u32 = 0o744;

impl Lock {
    pub(crate) fn file_mode(&self) -> u32 {
        if self.preemptible { PREEMPTIBLE_MODE } else { 0o644 }
    }
}

/// What reading a lock file has found.
#[derive(Debug)]
pub enum Found {
    Lock(Box<Lock>),
    Unreadable(Unreadable),
}

/// A lock that is damaged, or of a later format.
#[derive(Debug)]
pub struct Unreadable {
    error: Error,
    /// The holder, if it can be read. Its fields mean the same in every format.
    pub holder: Option<Box<Holder>>,
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl Found {
    pub fn is_preemptible(&self) -> bool {
        matches!(self, Found::Lock(lock) if lock.preemptible)
    }

    pub fn life(&self) -> Life {
        match self {
            Found::Lock(lock) => lock.holder.life(),
            Found::Unreadable(Unreadable { holder: Some(holder), .. }) if holder.life() == Life::Alive => {
                Life::Alive
            }
            // A later release may hold its locks by more than the holder.
            Found::Unreadable(_) => Life::InDoubt,
        }
    }
}

/// A look at `locks/` without the guard, good for reports and for choosing what to try.
pub struct Locks {
    pub(crate) dir: Dir,
    pub(crate) lapse_after: Option<Duration>,
    hints: OnceCell<Option<Dir>>,
}

/// What a listing shows of one card.
#[derive(Clone, Copy, Default)]
pub struct Glance {
    pub is_locked: bool,
    pub sharers: usize,
    pub is_booked: bool,
}

impl Locks {
    pub fn open(pool: &Pool) -> Result<Locks> {
        Ok(Locks::in_folder(pool.locks()?, pool))
    }

    /// Only for reading this host's own locks by their names, which its cache always has right.
    pub fn open_own(pool: &Pool) -> Result<Locks> {
        Ok(Locks::in_folder(pool.cached_locks()?, pool))
    }

    fn in_folder(dir: Dir, pool: &Pool) -> Locks {
        Locks { dir, lapse_after: pool.settings.bookings.lapse_after, hints: OnceCell::new() }
    }

    /// Lists `locks/`, with an entry for each card that has any file. A listing may be stale, so this is only a hint.
    pub fn glance(&self) -> Result<HashMap<LockName, Glance>> {
        let mut cards = HashMap::<_, Glance>::new();
        for (card, file) in
            self.dir.names()?.into_iter().filter_map(|file| Some((LockName::subject_of(&file)?, file)))
        {
            let is_own_name = file == card.0;
            let glance = cards.entry(card).or_default();
            glance.is_locked |= is_own_name;
            glance.sharers += usize::from(!is_own_name && file.ends_with(".lock"));
            glance.is_booked |= file.ends_with(BOOKINGS);
        }
        Ok(cards)
    }

    /// Puts on a host's cards, as the hints remember them, what a [glance](Locks::glance) shows of their locks.
    pub fn mark(&self, glance: &HashMap<LockName, Glance>, view: &mut HostView) {
        for card in &mut view.cards {
            let Some((name, seen)) =
                LockName::gpu(&card.gpu.uuid).and_then(|name| glance.get_key_value(&name))
            else {
                continue;
            };
            card.hold = seen.is_locked.then(|| Hold::Unreadable { why: "by a job".into() });
            (card.sharers.len()..seen.sharers).for_each(|_| card.give_to("", "", Some(0), None));
            if seen.is_booked && !seen.is_locked {
                let bookings = self.bookings(name).unwrap_or_default();
                card.bookings = bookings.iter().map(|(booking, _)| booking.to_booked()).collect();
            }
        }
    }

    pub(crate) fn hints(&self) -> Option<&Dir> {
        self.hints.get_or_init(|| self.dir.sibling("hosts").ok()?).as_ref()
    }

    pub fn path(&self, name: &LockName) -> PathBuf {
        self.dir.join(&name.0)
    }

    /// A listing may be stale, so it is only ever a hint.
    pub fn names(&self) -> Result<HashSet<LockName>> {
        Ok(self.dir.names()?.into_iter().filter_map(|name| name.try_into().ok()).collect())
    }

    /// The uid of the lock's user, and whether its job is pre-emptible. Both are found without opening it.
    pub fn owner(&self, name: &LockName) -> Option<(u32, bool)> {
        self.dir.stat(&name.0).ok()?.map(|stat| (stat.uid, stat.mode == PREEMPTIBLE_MODE))
    }

    pub fn read(&self, name: &LockName) -> Option<Found> {
        find(&self.dir, name)
    }

    /// The lock, unless there is none or its holder is dead.
    pub fn read_live(&self, name: &LockName) -> Option<Found> {
        self.read(name).filter(|found| found.life() != Life::Dead)
    }

    /// When a job last left the card. Meaningful only on the GPU's own host, whose clock set the time.
    pub fn released_at(&self, name: &LockName) -> Option<Timestamp> {
        let time = self.hints()?.stat(&name.released()).ok()??.modified;
        (time <= Timestamp::now()).then_some(time)
    }
}

pub(crate) fn find(dir: &Dir, name: &LockName) -> Option<Found> {
    #[derive(Deserialize)]
    struct Lasting {
        holder: Box<Holder>,
    }
    match record::read(dir, &name.0) {
        Ok(lock) => lock.map(Found::Lock),
        Err(error) => {
            let holder = record::read_lasting(dir, &name.0).map(|Lasting { holder }| holder);
            Some(Found::Unreadable(Unreadable { error, holder }))
        }
    }
}
