//! Pools with AMD cards and ARM hosts.

mod amd;
mod arm;
mod choosing;
mod sysfs;
