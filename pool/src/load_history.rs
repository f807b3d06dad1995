//! What each host's cards have been doing, among the hints.
//!
//! | under `hosts/` | holds |
//! |---|---|
//! | `<host>.probe.json` | the last probe |
//! | `<host>.load/<n>.json` | one day in UTC: a letter for each minute of each card. The names go round |
//!
//! Any user on that host writes them, always by replacing a whole file, so nobody ever writes into
//! another's. They are for reports and for ranking: nothing that ends a job rests on them.

use std::collections::BTreeMap;
use std::ops::Range;

use gpudibs_policy::{Advice, HostView, Sample};
use serde::{Deserialize, Serialize};

use crate::{Dir, Pool, Result, Timestamp, record};

pub const DAYS_KEPT: i64 = 35;
const MINUTES_A_DAY: i64 = 24 * 60;
/// Cards that have left a host stay in that day's file, up to this many in all.
const MOST_CARDS: usize = 2048;

#[derive(Serialize, Deserialize)]
pub struct LastProbe {
    pub probed_at: Timestamp,
    pub view: HostView,
}

impl LastProbe {
    pub fn read(pool: &Pool, host: &str) -> Option<LastProbe> {
        record::read(&pool.hints().ok()?, &format!("{host}.probe.json")).ok()?
    }

    pub fn write(&self, pool: &Pool, host: &str) -> Result<()> {
        pool.cached_hints()?.replace_unsynced(&format!("{host}.probe.json"), &record::encode(self))
    }
}

/// One host's day.
#[derive(Serialize, Deserialize)]
pub struct Day {
    /// Since 1970.
    day: i64,
    /// By UUID.
    cards: BTreeMap<String, String>,
}

impl Day {
    /// The day of that minute. One that cannot be read is empty.
    pub fn read(pool: &Pool, host: &str, minute: i64) -> Day {
        Day::read_in(folder(pool, host).as_ref(), minute.div_euclid(MINUTES_A_DAY))
    }

    fn read_in(folder: Option<&Dir>, day: i64) -> Day {
        let found = folder.and_then(|folder| record::read::<Day>(folder, &file_name(day)).ok()?);
        let is_sound = |letters: &String| letters.is_ascii() && letters.len() <= MINUTES_A_DAY as usize;
        found
            .filter(|found| {
                found.day == day && found.cards.len() <= MOST_CARDS && found.cards.values().all(is_sound)
            })
            .unwrap_or(Day { day, cards: BTreeMap::new() })
    }

    pub fn has(&self, minute: i64) -> bool {
        self.cards.values().any(|letters| sample(letters, minute).is_some())
    }

    pub fn add(&mut self, minute: i64, view: &HostView) {
        let at = minute.rem_euclid(MINUTES_A_DAY) as usize;
        for (card, sample) in view.cards.iter().filter_map(|card| Some((card, Sample::of(card)?))) {
            let letters = self.cards.entry(card.gpu.uuid.clone()).or_default();
            let gap = (at + 1).saturating_sub(letters.len());
            letters.extend(std::iter::repeat_n(char::from(Sample::UNKNOWN), gap));
            letters.replace_range(at..=at, &char::from(sample.letter()).to_string());
        }
    }

    pub fn write(&self, pool: &Pool, host: &str) -> Result<()> {
        let (hints, mode) = pool.hints_with_mode()?;
        hints
            .ensure_child(&format!("{host}.load"), mode)?
            .replace_unsynced(&file_name(self.day), &record::encode(self))
    }
}

/// For each card by its UUID, a sample or none for each of these minutes.
pub fn read(pool: &Pool, host: &str, minutes: Range<i64>) -> BTreeMap<String, Vec<Option<Sample>>> {
    let (mut cards, folder) = (BTreeMap::new(), folder(pool, host));
    let last_day = (minutes.end - 1).div_euclid(MINUTES_A_DAY);
    for day in minutes.start.div_euclid(MINUTES_A_DAY).max(last_day - DAYS_KEPT + 1)..=last_day {
        let part = minutes.start.max(day * MINUTES_A_DAY)..minutes.end.min((day + 1) * MINUTES_A_DAY);
        for (uuid, letters) in Day::read_in(folder.as_ref(), day).cards {
            let samples = cards.entry(uuid).or_insert_with(|| vec![None; minutes.clone().count()]);
            part.clone()
                .for_each(|minute| samples[(minute - minutes.start) as usize] = sample(&letters, minute));
        }
    }
    cards
}

/// By UUID, for the cards that have any sample from the last hours.
pub fn advice(pool: &Pool, host: &str) -> BTreeMap<String, Advice> {
    let now = Timestamp::now().minute();
    let cards = read(pool, host, now + 1 - Advice::MINUTES..now + 1);
    cards.into_iter().filter_map(|(uuid, samples)| Some((uuid, Advice::of(&samples)?))).collect()
}

fn sample(letters: &str, minute: i64) -> Option<Sample> {
    Sample::from_letter(*letters.as_bytes().get(minute.rem_euclid(MINUTES_A_DAY) as usize)?)
}

fn folder(pool: &Pool, host: &str) -> Option<Dir> {
    pool.cached_hints().ok()?.child(&format!("{host}.load")).ok()?
}

fn file_name(day: i64) -> String {
    format!("{}.json", day.rem_euclid(DAYS_KEPT))
}

/// Keeps the last of these probes as the host's last, and each in its load history if that lacks the probe's minute.
/// Failing to is no error.
pub fn record(pool: &Pool, host: &str, probes: &[LastProbe]) {
    let day_of = |probe: &LastProbe| probe.probed_at.minute().div_euclid(MINUTES_A_DAY);
    for probes in probes.chunk_by(|a, b| day_of(a) == day_of(b)) {
        let mut day = Day::read(pool, host, probes[0].probed_at.minute());
        let new = Vec::from_iter(probes.iter().filter(|probe| !day.has(probe.probed_at.minute())));
        new.iter().for_each(|probe| day.add(probe.probed_at.minute(), &probe.view));
        // The history is only for reports and ranking, which allow for a missing minute.
        let _ = (!new.is_empty()).then(|| day.write(pool, host));
    }
    // The last probe is only a hint, and the next one replaces it.
    let _ = probes.last().map(|probe| probe.write(pool, host));
}

/// Sets each card's advice from its load history.
pub fn add_advice(pool: &Pool, host: &str, view: &mut HostView) {
    let advice = advice(pool, host);
    view.cards.iter_mut().for_each(|card| card.advice = advice.get(&card.gpu.uuid).copied());
}

#[cfg(test)]
mod tests {
    use gpudibs_policy::{Card, Gpu};

    use super::*;

    #[test]
    fn the_files_go_round_and_a_minute_without_a_sample_is_unknown() {
        let root = tempfile::tempdir().unwrap();
        Dir::open(root.path()).unwrap().replace("hosts.txt", b"a").unwrap();
        let pool = Pool::open(root.path()).unwrap();
        let gpu = Gpu { uuid: "GPU-0".into(), utilization_gpu: Some(50), ..Gpu::default() };
        let view = HostView { cards: vec![Card { gpu, ..Card::default() }], ..HostView::default() };
        let known = |minutes| -> Vec<bool> {
            read(&pool, "a", minutes).values().flatten().map(Option::is_some).collect()
        };
        for minute in (1..=100).flat_map(|day| [day * MINUTES_A_DAY - 1, day * MINUTES_A_DAY + 1]) {
            assert!(!Day::read(&pool, "a", minute).has(minute));
            {
                let mut day = Day::read(&pool, "a", minute);
                day.add(minute, &view);
                day.write(&pool, "a").unwrap()
            };
        }
        let midnight = 100 * MINUTES_A_DAY;
        assert_eq!(known(midnight - 2..midnight + 3), [false, true, false, true, false]);
        assert_eq!(known(MINUTES_A_DAY..MINUTES_A_DAY + 3), [false; 0]);
        assert_eq!(folder(&pool, "a").unwrap().names().unwrap().len() as i64, DAYS_KEPT);
    }
}
