//! Telling a bad card from a bad program, and how long a bad card rests.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How many jobs in a row must fail on a card before their batch's jobs elsewhere count against it.
pub const FAILURES_IN_A_ROW: u32 = 3;
const FIRST_REST: Duration = Duration::from_secs(60);
/// A run of failures may be a run of bad parameters, so it never rests a card for longer than this.
const LONGEST_IN_DOUBT: Duration = Duration::from_secs(3600);
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// What a failed job's error says of the cause.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Blame {
    /// The card has reported a fault of its own, which no program can cause.
    Device,
    /// The driver would not start. A program can bring that about too, as by hiding its cards.
    Driver,
    /// A device assert, or an illegal access.
    Program,
}

/// What is known when a job has failed on a card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Symptoms {
    pub blame: Option<Blame>,
    /// How many jobs of the batch have failed on the card in a row, since its last rest.
    pub failures: u32,
    /// How often the card has rested since a job last did well on it.
    pub rests: u32,
    /// A job of the batch has outlived those failures on another card.
    pub lives_elsewhere: bool,
    /// The driver has failed the batch wherever it was tried.
    pub fails_everywhere: bool,
}

/// How long the card is to rest. `None` if the program is to blame, or nothing tells yet.
pub fn rest_after(symptoms: Symptoms) -> Option<Duration> {
    let longest = match symptoms.blame {
        Some(Blame::Device) => LONGEST,
        Some(Blame::Driver) if symptoms.lives_elsewhere || !symptoms.fails_everywhere => LONGEST,
        None if symptoms.failures >= FAILURES_IN_A_ROW && symptoms.lives_elsewhere => LONGEST_IN_DOUBT,
        _ => return None,
    };
    Some((FIRST_REST * 4u32.pow(symptoms.rests.min(8))).min(longest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minutes(symptoms: Symptoms) -> Option<u64> {
        rest_after(symptoms).map(|rest| rest.as_secs() / 60)
    }

    #[test]
    fn a_device_error_rests_a_card_at_once_for_growing_times() {
        let rest = |rests| minutes(Symptoms { blame: Some(Blame::Device), rests, ..Symptoms::default() });
        assert_eq!([0, 1, 2, 3, 6, u32::MAX].map(rest), [1, 4, 16, 64, 1440, 1440].map(Some));
    }

    #[test]
    fn other_failures_count_only_in_a_row_and_beside_jobs_that_live() {
        let bad = Symptoms { failures: 3, lives_elsewhere: true, ..Symptoms::default() };
        assert_eq!((minutes(bad), minutes(Symptoms { rests: 9, ..bad })), (Some(1), Some(60)));
        assert_eq!(minutes(Symptoms { failures: 2, ..bad }), None);
        assert_eq!(minutes(Symptoms { failures: 100, lives_elsewhere: false, ..bad }), None);
        assert_eq!(minutes(Symptoms { blame: Some(Blame::Program), ..bad }), None);
    }

    #[test]
    fn a_driver_that_fails_everywhere_blames_the_program() {
        let once = Symptoms { blame: Some(Blame::Driver), failures: 1, ..Symptoms::default() };
        assert_eq!((minutes(once), minutes(Symptoms { fails_everywhere: true, ..once })), (Some(1), None));
    }
}
