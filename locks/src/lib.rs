//! GPU locks. **Only a GPU's own host changes its locks.**
//!
//! There, all contenders share one kernel, one NFS cache and one process table, so a stale lock
//! can be proved stale and removed without a race. Other machines only list `locks/`, as a hint.
//!
//! - A lock is the file `locks/<gpu uuid>.lock`. A host decides by opening those names, never by
//!   listing. A job without a GPU takes one of its machine's `.core` files in the same way.
//! - Jobs that share a card each take a slot, `<gpu uuid>.<slot>.lock`. A card's bookings lie beside its locks.
//! - A machine's processors, its memory and the requests to give way are in one file of [`Promises`].
//! - Every change happens under the [`Guard`]: `flock` on the folder `locks/` itself, which stays
//!   inside the kernel even on NFS, or a socket's name where it would not. It is never held across a probe,
//!   a fork or a job.
//! - A lock holds a token made for this one try, and its [`Holder`]. Release removes only a lock
//!   with one's own token.
//! - A holder is dead only when its own machine proves it. In doubt it lives, and a lock that
//!   cannot be understood is held.
//! - Taking a lock removes the dead one that it meets, so a crash needs no operator.

mod booking;
pub mod capacity;
mod card_locks;
mod guard;
mod holder;
mod lock;
pub mod machine_wide;
mod name;
pub mod processes;
mod promises;
mod self_test;
mod slots;
mod taking;

pub use booking::{Booking, MOST_BOOKINGS};
pub use card_locks::CardLocks;
pub use guard::Guard;
pub use holder::{Holder, Life, Machine, ProcessId};
pub use lock::{Found, Glance, LINGER, Lock, Locks};
pub use name::{LockName, promises_file};
pub use promises::{KEPT_FOR_ASKER, PendingYield, Promise, Promises, VICTIMS_SLACK, Yielding};
pub use self_test::test_file_system;
pub use taking::{Held, Taken};
