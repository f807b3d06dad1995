//! A job's results are its own, are never lost, and come from the code on record.

mod artifacts;
mod inheritance;
mod metrics;
mod privacy;
mod prune;
mod python;
mod snapshots;
mod sweeps;
