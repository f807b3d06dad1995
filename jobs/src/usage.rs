//! `usage.json`: how much an attempt has used its GPUs and its host, as sampled by its supervisor.

use std::collections::BTreeMap;
use std::time::Duration;

use gpudibs_policy::IDLE_BELOW;
use gpudibs_pool::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub sampled_at: Timestamp,
    /// The memory in use on one card.
    pub memory_mb: Option<Gauge>,
    pub utilization: Option<Gauge>,
    /// The memory in use on the attempt's fullest card, in the last sample.
    pub memory_now_mb: Option<u64>,
    /// The part of the utilisation's `gpu_seconds` in which a card did nothing.
    pub idle_gpu_seconds: f64,
    /// For each idle card, by index, the time since which every sample has found it idle.
    pub idle_since: BTreeMap<u32, Timestamp>,
    /// The cards on which the attempt has processes although it was not given them.
    pub strays: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_use: Option<HostUse>,
}

/// What an attempt has used of its host's memory and processors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostUse {
    pub peak_ram_mb: u64,
    pub cpu_seconds: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gauge {
    pub peak: u64,
    pub mean: f64,
    /// How much time the samples stand for, summed over the cards.
    pub gpu_seconds: f64,
}

/// One of the attempt's cards in one sample.
pub struct CardUse {
    pub index: u32,
    pub memory_mb: Option<u64>,
    pub utilization: Option<u64>,
}

impl Usage {
    /// The sample stands for the `span` before it. A card that is missing from it is not known to be idle.
    pub fn add(&mut self, cards: &[CardUse], at: Timestamp, span: Duration) {
        let (seconds, idle_before) = (span.as_secs_f64(), std::mem::take(&mut self.idle_since));
        for card in cards {
            card.memory_mb.inspect(|&mb| self.memory_mb.get_or_insert_default().add(mb, seconds));
            card.utilization.inspect(|&load| self.utilization.get_or_insert_default().add(load, seconds));
            if card.utilization.is_some_and(|load| load < IDLE_BELOW) {
                self.idle_gpu_seconds += seconds;
                self.idle_since.insert(card.index, idle_before.get(&card.index).copied().unwrap_or(at));
            }
        }
        (self.sampled_at, self.memory_now_mb) = (at, cards.iter().filter_map(|card| card.memory_mb).max());
    }

    /// Adds another node's figures. Which cards are idle or strayed onto stays as it is on this node.
    pub fn with_other_node(self, other: Usage) -> Usage {
        fn both<T: Copy>(own: Option<T>, other: Option<T>, join: fn(T, T) -> T) -> Option<T> {
            own.into_iter().chain(other).reduce(join)
        }
        Usage {
            memory_mb: both(self.memory_mb, other.memory_mb, Gauge::with_other_node),
            utilization: both(self.utilization, other.utilization, Gauge::with_other_node),
            memory_now_mb: self.memory_now_mb.max(other.memory_now_mb),
            idle_gpu_seconds: self.idle_gpu_seconds + other.idle_gpu_seconds,
            host_use: both(self.host_use, other.host_use, HostUse::with_other_node),
            ..self
        }
    }

    /// The cards that had been idle for at least that long at the last sample, each with for how long.
    pub fn idle_cards(&self, least: Duration) -> impl Iterator<Item = (u32, Duration)> {
        let lengths = self.idle_since.iter().map(|(&index, &since)| (index, self.sampled_at.since(since)));
        lengths.filter(move |(_, length)| *length >= least)
    }
}

impl HostUse {
    /// For a job across hosts: the larger peak, and the processor time of both.
    pub(crate) fn with_other_node(self, other: HostUse) -> HostUse {
        HostUse {
            peak_ram_mb: self.peak_ram_mb.max(other.peak_ram_mb),
            cpu_seconds: self.cpu_seconds + other.cpu_seconds,
        }
    }
}

impl Gauge {
    fn with_other_node(self, other: Gauge) -> Gauge {
        let gpu_seconds = self.gpu_seconds + other.gpu_seconds;
        let sum = self.mean * self.gpu_seconds + other.mean * other.gpu_seconds;
        Gauge { peak: self.peak.max(other.peak), mean: sum / gpu_seconds.max(f64::MIN_POSITIVE), gpu_seconds }
    }

    fn add(&mut self, value: u64, seconds: f64) {
        self.gpu_seconds += seconds;
        self.mean += (value as f64 - self.mean) * seconds / self.gpu_seconds.max(f64::MIN_POSITIVE);
        self.peak = self.peak.max(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sample with the seconds that it stands for.
    fn after(samples: &[(u64, Option<u64>)]) -> Usage {
        let (mut usage, mut at) = (Usage::default(), Timestamp::default());
        for &(seconds, utilization) in samples {
            let span = Duration::from_secs(seconds);
            at = at + span;
            usage.add(&[CardUse { index: 3, memory_mb: None, utilization }], at, span);
        }
        usage
    }

    #[test]
    fn the_mean_is_over_time_and_not_over_samples() {
        let usage = after(&[(10, Some(0)), (30, Some(100)), (60, None)]);
        let load = usage.utilization.unwrap();
        assert_eq!((load.mean, load.peak, load.gpu_seconds, usage.idle_gpu_seconds), (75.0, 100, 40.0, 10.0));
        assert!(usage.memory_mb.is_none());
    }

    #[test]
    fn an_unknown_load_breaks_an_idle_stretch_as_a_busy_one_does() {
        let idle_for = |between| {
            let usage = after(&[(30, Some(0)), (30, between), (30, Some(4)), (30, Some(0))]);
            usage.idle_cards(Duration::ZERO).map(|(_, length)| length.as_secs()).sum::<u64>()
        };
        assert_eq!([Some(0), Some(5), None].map(idle_for), [90, 30, 30]);
    }
}
