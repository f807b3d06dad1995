//! Black-box tests: they drive the built programs, with real processes, sshd, shells and conda.
//! Only the GPUs are simulated. `scripts/test` provides the tools, and picks suites by module name.
#![allow(clippy::unwrap_used)]

mod advice;
mod back_ends;
mod bad_input;
mod bookings;
mod by_hand;
mod chaos;
mod choosing;
mod commands;
mod completions;
mod conda;
mod crashes;
mod dependencies;
mod doctor_jobs;
mod environment;
mod formats;
mod harness;
mod init;
mod job_files;
mod launching;
mod manual;
mod metering;
mod nvml;
mod on_end;
mod order;
mod overview;
mod parsers;
mod privileged;
mod processes;

mod queue;
mod races;
mod recovery;
mod results;
mod retries;
mod sharing;
mod shell;
mod slips;
mod slurm;
mod smi;

mod ssh;
mod sweeps;
mod top;
mod usage;
mod users;
mod venv;
mod without_the_disk;
