//! One minute in a card's history, which is written as one character.

/// A card below this utilisation, in per cent, is doing nothing.
pub const IDLE_BELOW: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupant {
    Nobody,
    Job,
    /// Someone who does not use gpudibs.
    Outsider,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub occupant: Occupant,
    /// Utilisation, from 0 to 10.
    pub tenths: u8,
}

impl Sample {
    /// Stands for a minute without a sample.
    pub const UNKNOWN: u8 = b'.';
    const NOBODY: u8 = b'_';

    /// `_` for nobody, `a` to `k` for a job, and `A` to `K` for an outsider.
    pub fn letter(self) -> u8 {
        match self.occupant {
            Occupant::Nobody => Sample::NOBODY,
            Occupant::Job => b'a' + self.tenths,
            Occupant::Outsider => b'A' + self.tenths,
        }
    }

    pub fn from_letter(letter: u8) -> Option<Sample> {
        let (occupant, tenths) = match letter {
            Sample::NOBODY => (Occupant::Nobody, 0),
            b'a'..=b'k' => (Occupant::Job, letter - b'a'),
            b'A'..=b'K' => (Occupant::Outsider, letter - b'A'),
            _ => return None,
        };
        Some(Sample { occupant, tenths })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Card;
    use crate::samples::{card, held};

    fn letter(load: Option<u64>, change: fn(&mut Card)) -> Option<char> {
        let mut card = card(0, 24_000);
        card.gpu.utilization_gpu = load;
        change(&mut card);
        let sample = Sample::of(&card)?;
        assert_eq!(Sample::from_letter(sample.letter()), Some(sample));
        Some(sample.letter().into())
    }

    #[test]
    fn a_letter_tells_who_was_there_and_how_busy() {
        let under_a_job = |load| letter(Some(load), |card| card.hold = Some(held("ana"))).unwrap();
        assert_eq!([0, 4, 5, 50, 100, 900].map(under_a_job), ['a', 'a', 'b', 'f', 'k', 'k']);
        assert_eq!(letter(Some(0), |card| card.gpu.process_count = Some(1)), Some('A'));
        assert_eq!(letter(Some(97), |_| {}), Some('K'));
        assert_eq!(letter(Some(97), |card| card.just_released = true), Some('_'));
    }

    #[test]
    fn an_unknown_load_is_no_sample() {
        assert_eq!((letter(None, |_| {}), Sample::from_letter(Sample::UNKNOWN)), (None, None));
    }
}
