//! What a card's last hours say about its next one.
//!
//! Only use outside gpudibs counts against it. A job that has left will not come back unasked, but someone's
//! script may.

use serde::{Deserialize, Serialize};

use crate::{Occupant, Sample};

/// A summary of a card's recent load. All figures are in per cent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    /// The mean load, whoever caused it.
    pub average: u8,
    /// How much of the time someone outside gpudibs was on it.
    pub busy: u8,
    /// The load from outside to expect, with later minutes counting for more.
    pub predicted: u8,
    /// The chance of finding it left alone, weighted in the same way.
    pub score: u8,
}

impl Advice {
    pub const MINUTES: i64 = 12 * 60;
    const HALF_LIFE: f64 = 180.0;

    /// From a sample or none for each minute, the latest last. `None` without any.
    pub fn of(minutes: &[Option<Sample>]) -> Option<Advice> {
        let samples =
            || minutes.iter().rev().enumerate().filter_map(|(age, sample)| Some((age as f64, (*sample)?)));
        let mean = |weight: fn(f64) -> f64, value: &dyn Fn(Sample) -> f64| {
            let sum: f64 = samples().map(|(age, sample)| weight(age) * value(sample)).sum();
            (100.0 * sum / samples().map(|(age, _)| weight(age)).sum::<f64>()).round() as u8
        };
        let (even, fading) = (|_| 1.0, |age: f64| (-age / Advice::HALF_LIFE).exp2());
        let load = |sample: Sample| f64::from(sample.tenths) / 10.0;
        let is_outside = |sample: Sample| f64::from(u8::from(sample.occupant == Occupant::Outsider));
        samples().next().map(|_| Advice {
            average: mean(even, &load),
            busy: mean(even, &is_outside),
            predicted: mean(fading, &|sample| load(sample) * is_outside(sample)),
            score: 100 - mean(fading, &is_outside),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(letters: &str) -> Option<[u8; 4]> {
        let minutes: Vec<_> = letters.bytes().flat_map(|letter| [Sample::from_letter(letter); 180]).collect();
        Advice::of(&minutes).map(|it| [it.average, it.busy, it.predicted, it.score])
    }

    #[test]
    fn outside_use_counts_the_more_the_later_and_jobs_and_gaps_do_not() {
        assert_eq!(advice("K_"), Some([50, 50, 33, 67]));
        assert_eq!(advice("_F.."), Some([25, 50, 33, 33]));
        assert_eq!(advice("kk"), Some([100, 0, 0, 100]));
        assert_eq!(advice(".."), None);
    }
}
