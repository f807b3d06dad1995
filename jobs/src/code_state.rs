//! `git.json`: which code an attempt started with.

use gpudibs_pool::{Result, record};
use serde::{Deserialize, Serialize};

use crate::{Attempt, files};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CodeState {
    pub commit: Option<String>,
    /// Whether a tracked file differs from the commit. `None` if git took too long to tell.
    pub is_dirty: Option<bool>,
    /// The commit is another than at the submit, or a tracked file has been edited since.
    pub has_changed: bool,
}

impl Attempt {
    pub fn code_state(&self) -> Option<CodeState> {
        record::read_final(&self.dir, files::CODE).ok()?
    }

    pub fn set_code_state(&self, state: &CodeState, file_mode: u32) -> Result<()> {
        self.dir.replace_with_mode(files::CODE, &record::encode(state), file_mode)
    }
}
