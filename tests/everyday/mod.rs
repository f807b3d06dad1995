//! What spares a researcher glue: defaults, ports, a look inside a job, scripts for Slurm, and what agents need.

mod agents;
mod defaults;
mod inside;
mod keys;
mod ports;
mod scripts;
mod start_times;
