//! Reading AMD's GPUs from sysfs alone. ROCm's library changes its structs and its tools their output, and whoever opens
//! `/dev/kfd` is listed as a process on the cards.
//!
//! KFD, the kernel's compute driver, has a **node** for each card, or for each partition of one.

mod cards;
mod nodes;
mod processes;
mod sysfs;

pub use sysfs::Sysfs;

pub fn has_driver() -> bool {
    Sysfs::of_this_machine().path(nodes::FOLDER).exists()
}
