//! Keeping a runner's settings as fresh as its work needs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpudibs_pool::Pool;

use crate::RunnerError;

/// What the runner is doing, which decides how old its settings may be.
#[derive(Clone, Copy)]
pub enum Occasion {
    /// It is about to start a job.
    Start,
    /// The settings forbid any start on its host.
    Forbidden,
    Awake,
    Asleep,
}

pub struct SettingsWatch {
    read_at: Instant,
    pub may_have_changed: bool,
    /// What is wrong with the settings as they are now.
    pub fault: Option<String>,
}

impl SettingsWatch {
    pub fn new() -> SettingsWatch {
        SettingsWatch { read_at: Instant::now(), may_have_changed: false, fault: None }
    }

    pub fn is_due(&self, occasion: Occasion) -> bool {
        let seconds = match if self.may_have_changed { Occasion::Start } else { occasion } {
            Occasion::Start => 2,
            Occasion::Forbidden => 10,
            Occasion::Awake => 60,
            Occasion::Asleep => 600,
        };
        self.read_at.elapsed() > Duration::from_secs(seconds)
    }

    /// The pool to go on with, or `None` if nothing has changed. After a fault that is the old pool.
    pub fn reread(&mut self, pool: &Arc<Pool>) -> Result<Option<Arc<Pool>>, RunnerError> {
        (self.read_at, self.may_have_changed) = (Instant::now(), false);
        if self.fault.is_none() && !pool.has_other_settings() {
            return Ok(None);
        }
        let path = pool.present_path();
        // Any other fault of the path may pass, and is one of the settings.
        if pool.has_left(&path) {
            return Err(RunnerError::Fatal(format!("the pool is no longer at {}", path.display())));
        }
        let opened = Pool::open(&path);
        self.fault = opened.as_ref().err().map(ToString::to_string);
        match opened {
            Err(error) if pool.is_removed() => Err(error.into()),
            opened => Ok(Some(opened.map_or_else(|_| pool.clone(), Arc::new))),
        }
    }
}
