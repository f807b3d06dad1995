//! The locks of a shared card.
//!
//! Whoever takes a card opens one more name, `<uuid>.shared`, and only if that exists the slots that it
//! counts. So a card that nobody shares costs little, and lowering the pool's limit hides no sharer.

use gpudibs_pool::{Result, Settings, record};
use serde::{Deserialize, Serialize};

use crate::name::SHARED;
use crate::{Found, Guard, LockName, Locks};

#[derive(Serialize, Deserialize)]
struct Shared {
    slots: u32,
}

impl Locks {
    /// The locks in the card's slots, dead or alive.
    pub fn sharers(&self, card: &LockName) -> Vec<(LockName, Found)> {
        self.slots(card).into_iter().filter_map(|name| self.read(&name).map(|found| (name, found))).collect()
    }

    /// The names that a sharer of the card could have.
    pub fn slots(&self, card: &LockName) -> Vec<LockName> {
        let slots = match record::read::<Shared>(&self.dir, &card.beside(SHARED)) {
            Ok(shared) => shared.map_or(0, |shared| shared.slots),
            Err(_) => u32::MAX,
        };
        (0..slots.min(Settings::MOST_SHARERS)).map(|slot| card.slot(slot)).collect()
    }
}

impl Guard {
    /// The name of a slot that has no lock, which everyone will look at from now on.
    pub fn open_slot(&self, card: &LockName) -> Result<Option<LockName>> {
        let known = self.locks.slots(card);
        if let Some(name) = known.iter().find(|name| self.locks.read(name).is_none()) {
            return Ok(Some(name.clone()));
        }
        let slot = known.len() as u32;
        if slot == Settings::MOST_SHARERS {
            return Ok(None);
        }
        self.locks.dir.replace(&card.beside(SHARED), &record::encode(&Shared { slots: slot + 1 }))?;
        Ok(Some(card.slot(slot)))
    }

    /// Removes the card's dead sharers, and returns the others. With the last goes the mark that it is shared.
    pub fn remove_stale_sharers(&self, card: &LockName) -> Result<Vec<Found>> {
        let (slots, mut live) = (self.locks.slots(card), Vec::new());
        for name in &slots {
            self.remove_stale(name, |_| false)?;
            live.extend(self.locks.read(name));
        }
        if live.is_empty() && !slots.is_empty() {
            self.locks.dir.remove(&card.beside(SHARED))?;
        }
        Ok(live)
    }
}
