//! Telling a bad card from a bad program, and how long a bad card rests.

use std::collections::BTreeSet;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How many jobs in a row must fail on a card before their batch's jobs elsewhere count against it.
pub const FAILURES_IN_A_ROW: u32 = 3;
const FIRST_REST: Duration = Duration::from_secs(60);
/// A run of failures may be a run of bad parameters, so it never rests a card for longer than this.
const LONGEST_IN_DOUBT: Duration = Duration::from_secs(3600);
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// What a failed job's error says of the cause.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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
    /// The batch fails in too many places for the cards to be the cause.
    pub is_widespread: bool,
}

/// Whether failures on these cards, beside jobs that live on those, look like bad parameters. Each card is its host and
/// its UUID. They do if most cards fail, unless those are all on one host where nothing lives.
pub fn most_cards_fail(failing: &BTreeSet<(&str, &str)>, living: &BTreeSet<(&str, &str)>) -> bool {
    let hosts = BTreeSet::from_iter(failing.iter().map(|(host, _)| host));
    failing.len() > living.len().max(1)
        && (hosts.len() > 1 || living.iter().any(|(host, _)| hosts.contains(host)))
}

/// How far a user's jobs keep off a card on which their last job has failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Suspicion {
    #[default]
    None,
    /// They prefer another card that is as good.
    Slight,
    /// They prefer any other card, which also shows whether they live elsewhere.
    Strong,
}

/// How long the card is to rest. `None` if the program is to blame, or nothing tells yet.
pub fn rest_after(symptoms: Symptoms) -> Option<Duration> {
    let longest = match symptoms.blame {
        Some(Blame::Device) => LONGEST,
        Some(Blame::Driver) if !symptoms.is_widespread => LONGEST,
        None if symptoms.failures >= FAILURES_IN_A_ROW
            && symptoms.lives_elsewhere
            && !symptoms.is_widespread =>
        {
            LONGEST_IN_DOUBT
        }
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
    fn most_cards_failing_blames_the_parameters_unless_they_are_one_whole_host() {
        let cards = |text: &'static str| BTreeSet::from_iter(text.split(' ').map(|card| (&card[..1], card)));
        let most = |failing, living| most_cards_fail(&cards(failing), &cards(living));
        assert!(most("a1 a2 a3", "a0") && most("a0 b0", "c0"));
        assert!(!most("a1", "a0") && !most("a0 a1 a2", "b0") && !most("a0 b0", "a1 b1"));
    }

    #[test]
    fn a_driver_that_fails_everywhere_blames_the_program() {
        let once = Symptoms { blame: Some(Blame::Driver), failures: 1, ..Symptoms::default() };
        assert_eq!((minutes(once), minutes(Symptoms { is_widespread: true, ..once })), (Some(1), None));
    }
}
