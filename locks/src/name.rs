//! The names in `locks/`.
//!
//! | name | says |
//! |---|---|
//! | `<uuid>.lock` | a job has the card to itself |
//! | `<uuid>.<slot>.lock` | a job shares it |
//! | `<uuid>.shared` | how many slots there are to look at. It is there before any of them |
//! | `<uuid>.bookings` | who has booked it |
//! | `<uuid>.used` | by its time, when a job last left it while it was booked |
//! | `<machine>.<n>.core` | a job without a GPU runs |
//! | `<machine>.promises` | which jobs have processors or memory there, or are pre-emptible |

use gpudibs_policy::InvalidValue;
use gpudibs_pool::digest;
use serde::{Deserialize, Serialize};

use crate::Machine;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct LockName(pub(crate) String);

pub(crate) const SHARED: &str = "shared";
pub(crate) const USED: &str = "used";
pub(crate) const BOOKINGS: &str = "bookings";
pub(crate) const PROMISES: &str = ".promises";

/// The name of this machine's [`Promises`](crate::Promises).
pub fn promises_file() -> String {
    format!("{}{PROMISES}", machine_name())
}

fn machine_name() -> String {
    let this = Machine::this();
    digest(format!("{} {}", this.machine_id, this.host_name).as_bytes())
}

impl LockName {
    /// `None` if the UUID would not make a plain file name, or could be taken for another's slot.
    pub fn gpu(uuid: &str) -> Option<LockName> {
        LockName::try_from(format!("{uuid}.lock")).ok().filter(|_| !uuid.contains('.'))
    }

    /// One for each core of this machine, for jobs without a GPU.
    pub fn cores() -> impl Iterator<Item = LockName> {
        let machine = machine_name();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (0..cores).map(move |core| LockName(format!("{machine}.{core}.core")))
    }

    /// The card or core that a file in `locks/` is about.
    pub fn subject_of(file: &str) -> Option<LockName> {
        if file.ends_with(".core") {
            file.to_owned().try_into().ok()
        } else {
            LockName::gpu(file.split_once('.')?.0)
        }
    }

    /// The card, if the file in `locks/` is the lock of a job that has it to itself.
    pub fn whole_card(file: &str) -> Option<LockName> {
        LockName::gpu(file.strip_suffix(".lock")?)
    }

    pub fn gpu_uuid(&self) -> Option<&str> {
        self.0.ends_with(".lock").then(|| self.stem())
    }

    pub(crate) fn slot(&self, slot: u32) -> LockName {
        LockName(self.beside(&format!("{slot}.lock")))
    }

    /// Another file about the same card.
    pub(crate) fn beside(&self, ending: &str) -> String {
        format!("{}.{ending}", self.stem())
    }

    /// A released lock moves to this name among the hints, where its time says when.
    pub(crate) fn released(&self) -> String {
        self.beside("lock.released")
    }

    fn stem(&self) -> &str {
        self.0.split('.').next().unwrap_or_default()
    }
}

impl TryFrom<String> for LockName {
    type Error = InvalidValue;

    fn try_from(name: String) -> Result<Self, InvalidValue> {
        let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:".contains(&byte));
        let suffixed = name.ends_with(".lock") || name.ends_with(".core");
        if plain && suffixed && name.len() <= 128 && !name.starts_with('.') {
            Ok(LockName(name))
        } else {
            Err(format!("`{name}` is not a lock's name").into())
        }
    }
}
