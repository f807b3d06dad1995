//! The kernel's files, below a root that a test can choose.

use std::fs;
use std::path::PathBuf;

pub struct Sysfs {
    pub root: PathBuf,
}

impl Sysfs {
    pub fn of_this_machine() -> Sysfs {
        Sysfs { root: "/".into() }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// `None` if the file cannot be read, or is empty.
    pub(super) fn text(&self, name: &str) -> Option<String> {
        let text = fs::read_to_string(self.path(name)).ok()?;
        Some(text.trim_end_matches('\0').trim().to_owned()).filter(|text| !text.is_empty())
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        let text = self.text(name)?;
        text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
    }

    /// `None` if the folder cannot be listed.
    pub fn names(&self, folder: &str) -> Option<Vec<String>> {
        let entries = fs::read_dir(self.path(folder)).ok()?.flatten();
        Some(entries.map(|entry| entry.file_name().to_string_lossy().into()).collect())
    }

    /// The entries whose names are numbers, in order.
    pub(super) fn numbered(&self, folder: &str) -> Option<Vec<u32>> {
        let mut numbers = Vec::from_iter(self.names(folder)?.iter().filter_map(|name| name.parse().ok()));
        numbers.sort();
        Some(numbers)
    }
}
