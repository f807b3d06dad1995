//! Keeping a retry off the cards that may have failed it, so that a bad card does not use up its attempts.

use std::time::{Duration, Instant};

use gpudibs_jobs::{Entry, Waitlist, index};
use gpudibs_policy::{HostView, Needs, Suspicion, Waiting};
use gpudibs_pool::{Pool, Result, Timestamp};

/// How long a retry that is due waits for another card, or for other jobs to show whether these are bad.
const PATIENCE: Duration = Duration::from_secs(10);

/// Pauses the new retries that could only go to suspect cards, if the user's other jobs are running somewhere.
pub fn pause_on_suspect_cards(pool: &Pool, list: &mut Waitlist, view: &HostView) -> Result<()> {
    if !has_only_suspect_cards_free(view) {
        return Ok(());
    }
    let now = Timestamp::now();
    let pause_of = |entry: &Entry| PATIENCE.checked_sub(now.since(entry.ticket.not_before?));
    let is_new_retry = |entry: &&mut Entry| {
        entry.is_ready(now) && has_failed_on(view, &entry.ticket.needs) && pause_of(entry).is_some()
    };
    let retries = Vec::from_iter(list.entries.iter_mut().filter(is_new_retry));
    let heartbeats = if retries.is_empty() { Vec::new() } else { index::listed(pool, &list.user)? };
    for entry in retries {
        if heartbeats.iter().any(|other| other.host.is_some() && other.attempt.job != entry.id.job) {
            entry.backoff_until = pause_of(entry).map(|pause| Instant::now() + pause);
        }
    }
    Ok(())
}

/// Puts the jobs that have failed on this host last while its free cards are suspect, so that other jobs try those.
pub fn put_last<'a>(mut jobs: Vec<Waiting<'a>>, view: &HostView) -> Vec<Waiting<'a>> {
    if has_only_suspect_cards_free(view) {
        jobs.sort_by_key(|job| has_failed_on(view, job.needs));
    }
    jobs
}

fn has_only_suspect_cards_free(view: &HostView) -> bool {
    let free =
        view.cards.iter().filter(|card| card.hold.is_none() && card.is_idle() && card.rests.is_empty());
    free.map(|card| card.suspicion).min().is_some_and(|least| least > Suspicion::None)
}

fn has_failed_on(view: &HostView, needs: &Needs) -> bool {
    view.cards.iter().any(|card| needs.failed_on.contains(&card.gpu.uuid))
}
