//! Unix accounts.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use nix::unistd::{Uid, User};

pub fn my_uid() -> u32 {
    static UID: LazyLock<u32> = LazyLock::new(|| Uid::effective().as_raw());
    *UID
}

pub fn my_name() -> String {
    name_of(my_uid())
}

/// The account's name, or its number if it has none. Remembered, since a look-up may go to LDAP.
pub fn name_of(uid: u32) -> String {
    static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let look_up = || match User::from_uid(Uid::from_raw(uid)) {
        Ok(Some(user)) => user.name,
        _ => uid.to_string(),
    };
    NAMES.lock().unwrap_or_else(PoisonError::into_inner).entry(uid).or_insert_with(look_up).clone()
}

pub fn uid_of(name: &str) -> Option<u32> {
    match User::from_name(name) {
        Ok(Some(user)) => Some(user.uid.as_raw()),
        _ => name.parse().ok(),
    }
}

/// This machine's own name.
pub fn host_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}
