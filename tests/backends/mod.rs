//! Each kind of host, and Slurm.

mod back_ends;
mod init;
mod slurm;
mod ssh;
mod without_the_disk;
