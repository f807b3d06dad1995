//! Which defaults a request wants.

use std::collections::{BTreeMap, BTreeSet};

/// Options go by the long names that they have on the command line.
#[derive(Clone, Default)]
pub struct DefaultOptions {
    pub profile: Option<String>,
    /// `--no-defaults`
    pub are_ignored: bool,
    /// The options that the user has given, each with its values.
    pub given: BTreeMap<String, Vec<String>>,
    /// The options whose defaults the user has turned off.
    pub off: BTreeSet<String>,
}

impl DefaultOptions {
    /// An option without values is turned off.
    pub fn note_given(&mut self, option: &str, values: Vec<String>) {
        if values.is_empty() {
            self.off.insert(option.into());
        } else {
            self.given.insert(option.into(), values);
        }
    }
}
