//! Waiting for a change of which no event tells.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_millis(1);

/// Sleeps between two looks of a wait that `began` then. The pause grows with the wait, so that a short wait ends soon
/// after its cause, and a long one costs few looks.
pub fn pause(began: Instant, longest: Duration) {
    std::thread::sleep((began.elapsed() / 8).clamp(SHORTEST, longest));
}
