//! Jobs that wait, and many jobs at once.

mod bad_cards;
mod best_host;
mod calls;
mod dependencies;
mod healing;
mod job_files;
mod on_end;
mod order;
mod progress;
mod queue;
mod retries;
mod standbys;
mod sweeps;
