//! Taking, releasing and removing locks, all under the guard.

use gpudibs_pool::{OrLog, Pool, Result, Timestamp, record};

use crate::lock::{Found, Lock, find};
use crate::{Guard, Life, LockName, Promise};

/// The answer to a try. Busy is no error.
#[derive(Debug)]
pub enum Taken {
    All(Held),
    Busy(LockName, Found),
}

/// Locks that this process took. If it dies without releasing them, they are swept.
#[derive(Debug)]
#[must_use]
pub struct Held {
    names: Vec<LockName>,
    token: String,
    first: Option<Box<Lock>>,
    has_promise: bool,
}

impl Guard {
    /// Takes all of the locks, which carry one token, or none of them.
    pub fn take_all(&self, wanted: &[(LockName, Lock)]) -> Result<Taken> {
        for (name, _) in wanted {
            match find(&self.locks.dir, name) {
                Some(found) if found.life() == Life::Dead => self.locks.dir.remove(&name.0)?,
                Some(found) => return Ok(Taken::Busy(name.clone(), found)),
                None => {}
            }
        }
        let held = Held {
            names: wanted.iter().map(|(name, _)| name.clone()).collect(),
            token: wanted.first().map(|(_, lock)| lock.token.clone()).unwrap_or_default(),
            first: wanted.first().map(|(_, lock)| lock.clone().into()),
            has_promise: false,
        };
        for (name, lock) in wanted {
            let failure =
                match record::publish_once_with_mode(&self.locks.dir, &name.0, lock, lock.file_mode()) {
                    Ok(stands) if stands.token == held.token => continue,
                    Ok(stands) => Ok(Taken::Busy(name.clone(), Found::Lock(Box::new(stands)))),
                    Err(error) => Err(error),
                };
            self.release(&held, false)?;
            return failure;
        }
        Ok(Taken::All(held))
    }

    /// Removes a lock whose holder is dead, or if `in_doubt` agrees, one that cannot be judged.
    /// Returns what it removed.
    pub fn remove_stale(
        &self,
        name: &LockName,
        in_doubt: impl FnOnce(&Found) -> bool,
    ) -> Result<Option<Found>> {
        let stale = find(&self.locks.dir, name).filter(|found| match found.life() {
            Life::Alive => false,
            Life::InDoubt => in_doubt(found),
            Life::Dead => true,
        });
        if let Some(found) = &stale {
            if !found.is_preemptible() {
                self.note_use(name);
            }
            self.locks.dir.remove(&name.0)?;
        }
        Ok(stale)
    }

    /// Records what the job has been promised beside its locks, if anything, and ends its request to victims. If that
    /// fails, the locks are released.
    pub fn add_promise(&self, mut held: Held, job_id: &str, promise: Option<Promise>) -> Result<Held> {
        held.has_promise = promise.is_some();
        let added = self.change_promises(|promises| {
            promises.requests.retain(|request| request.asked.job_id != job_id);
            promises.jobs.extend(promise);
        });
        match added {
            Ok(()) => Ok(held),
            Err(error) => self.release(&held, false).and(Err(error)),
        }
    }

    /// Writes into a job's locks when its time is up now.
    pub fn set_end(&self, held: &Held, ends_by: Option<Timestamp>) -> Result<()> {
        held.names.iter().try_for_each(|name| match find(&self.locks.dir, name) {
            Some(Found::Lock(lock)) if lock.token == held.token => {
                let bytes = record::encode(&Lock { ends_by, ..(*lock).clone() });
                self.locks.dir.replace_synced_with_mode(&name.0, &bytes, lock.file_mode())
            }
            _ => Ok(()),
        })
    }

    fn release(&self, held: &Held, was_used: bool) -> Result<()> {
        if held.has_promise {
            // The promise lapses anyway when this process exits.
            self.withdraw_promise(&held.token).or_log("withdraw a promise");
        }
        let hints = was_used.then(|| self.locks.hints()).flatten();
        for name in &held.names {
            if !matches!(find(&self.locks.dir, name), Some(Found::Lock(lock)) if lock.token == held.token) {
                continue;
            }
            if was_used && !held.first.as_ref().is_some_and(|lock| lock.preemptible) {
                self.note_use(name);
            }
            let moved = hints.filter(|_| name.gpu_uuid().is_some()).map(|hints| {
                self.locks.dir.set_time(&name.0, Timestamp::now())?;
                self.locks.dir.rename(&name.0, hints, &name.released())
            });
            if !matches!(moved, Some(Ok(()))) {
                self.locks.dir.remove(&name.0)?;
            }
            if let Some(card) = name.gpu_uuid().and_then(LockName::gpu).filter(|card| card != name) {
                self.remove_stale_sharers(&card)?;
            }
        }
        Ok(())
    }
}

impl Held {
    pub fn has_promise(&self) -> bool {
        self.has_promise
    }

    /// The first of the locks, if they are on cards that are not shared.
    pub fn on_whole_card(&self) -> Option<Box<Lock>> {
        self.first.clone().filter(|lock| lock.gpu_uuid.is_some() && lock.share_mb.is_none())
    }

    /// Releases the cards after a job, whose load may linger in their readings.
    pub fn release(self, pool: &Pool) -> Result<()> {
        Guard::take(pool)?.release(&self, true)
    }

    /// Releases cards on which nothing ran. Any load on them is someone else's, and must count.
    pub fn release_unused(self, pool: &Pool) -> Result<()> {
        Guard::take(pool)?.release(&self, false)
    }
}

#[cfg(test)]
mod tests {
    use gpudibs_pool::Dir;

    use super::*;
    use crate::holder::tests::{dead, live};
    use crate::{Holder, Locks};

    fn pool() -> (tempfile::TempDir, Pool) {
        let temporary = tempfile::tempdir().unwrap();
        Dir::open(temporary.path()).unwrap().replace("hosts.txt", b"a\n").unwrap();
        let pool = Pool::open(temporary.path()).unwrap();
        (temporary, pool)
    }

    fn name(uuid: &str) -> LockName {
        LockName::gpu(uuid).unwrap()
    }

    fn take(pool: &Pool, uuids: &[&str], holder: &Holder) -> Option<Held> {
        let lock = Lock {
            job_id: "job".into(),
            user: "ana".into(),
            host: "a".into(),
            gpu_index: None,
            gpu_uuid: None,
            token: gpudibs_pool::random_hex(),
            holder: holder.clone(),
            locked_at: Timestamp::now(),
            ends_by: None,
            share_mb: None,
            preemptible: false,
        };
        let wanted: Vec<_> = uuids.iter().map(|uuid| (name(uuid), lock.clone())).collect();
        match Guard::take(pool).unwrap().take_all(&wanted).unwrap() {
            Taken::All(held) => Some(held),
            Taken::Busy(..) => None,
        }
    }

    #[test]
    fn several_cards_are_taken_together_or_not_at_all() {
        let (_temporary, pool) = pool();
        let _b = take(&pool, &["b"], &live()).unwrap();
        assert!(take(&pool, &["a", "b"], &live()).is_none());
        assert_eq!(Locks::open(&pool).unwrap().names().unwrap(), [name("b")].into());
    }

    #[test]
    fn of_many_who_meet_one_dead_lock_exactly_one_wins() {
        let (_temporary, pool) = pool();
        let (dead, live) = (dead(), live());
        for round in 0..20 {
            let uuid = format!("round{round}");
            let _stale = take(&pool, &[&uuid], &dead).unwrap();
            let winners = std::thread::scope(|scope| {
                let tries: Vec<_> = (0..16).map(|_| scope.spawn(|| take(&pool, &[&uuid], &live))).collect();
                tries.into_iter().filter_map(|one| one.join().unwrap()).count()
            });
            assert_eq!(winners, 1);
        }
    }

    #[test]
    fn release_leaves_a_lock_with_another_token() {
        let (_temporary, pool) = pool();
        let swept = take(&pool, &["a"], &dead()).unwrap();
        let _successor = take(&pool, &["a"], &live()).unwrap();
        swept.release(&pool).unwrap();
        assert!(take(&pool, &["a"], &live()).is_none());
    }

    #[test]
    fn a_lock_that_cannot_be_understood_is_held_until_forced() {
        let (_temporary, pool) = pool();
        for content in [&b""[..], b"rubbish", br#"{"version": 99}"#] {
            pool.locks().unwrap().replace("a.lock", content).unwrap();
            assert!(take(&pool, &["a"], &live()).is_none());
            let guard = Guard::take(&pool).unwrap();
            assert!(guard.remove_stale(&name("a"), |_| false).unwrap().is_none());
            assert!(guard.remove_stale(&name("a"), |_| true).unwrap().is_some());
        }
    }

    #[test]
    fn even_force_leaves_a_live_lock() {
        let (_temporary, pool) = pool();
        let _held = take(&pool, &["a"], &live()).unwrap();
        assert!(Guard::take(&pool).unwrap().remove_stale(&name("a"), |_| true).unwrap().is_none());
    }

    #[test]
    fn only_a_card_that_ran_a_job_counts_as_released() {
        let (_temporary, pool) = pool();
        let before = Timestamp::now();
        take(&pool, &["used"], &live()).unwrap().release(&pool).unwrap();
        take(&pool, &["unused"], &live()).unwrap().release_unused(&pool).unwrap();
        let locks = Locks::open(&pool).unwrap();
        assert!(locks.names().unwrap().is_empty());
        assert!(locks.released_at(&name("used")) >= Some(before));
        assert_eq!(locks.released_at(&name("unused")), None);
    }

    #[test]
    fn a_uuid_cannot_name_a_path() {
        for uuid in ["", "../x", "a/b", ".hidden", "a b"] {
            assert_eq!(LockName::gpu(uuid), None, "{uuid}");
        }
    }
}
