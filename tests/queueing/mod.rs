//! Jobs that wait, and many jobs at once.

mod dependencies;
mod job_files;
mod on_end;
mod order;
mod queue;
mod retries;
mod sweeps;
