//! What all work on a pool needs: the pool itself, and the caller's observer.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use gpudibs_pool::{Hints, Host, Pool};

use crate::events::{Event, Observer};
use crate::failure::{Failure, Result};
use crate::helper::Helpers;

/// A clone is cheap, and may go to another thread.
#[derive(Clone)]
pub struct Context {
    pub pool: Arc<Pool>,
    pub(crate) observer: Arc<dyn Observer>,
    memory: Arc<Memory>,
}

/// What is found out once, for all clones.
#[derive(Default)]
struct Memory {
    helpers: OnceLock<Helpers>,
    has_reconciled: AtomicBool,
    hints: Mutex<Option<Hints>>,
}

impl Context {
    pub(crate) fn open(path: &Path, observer: Arc<dyn Observer>) -> Result<Context> {
        if path.as_os_str().as_encoded_bytes().contains(&b'\n') {
            return Err(Failure::usage("a pool's path cannot have a line break in it"));
        }
        let context = Context { pool: Pool::open(path)?.into(), observer, memory: Arc::default() };
        context.pool.settings.warnings.iter().for_each(|warning| context.warn(warning));
        Ok(context)
    }

    /// For the same pool, after its settings have changed.
    pub(crate) fn with_pool(&self, pool: Arc<Pool>) -> Context {
        Context { pool, ..self.clone() }
    }

    pub(crate) fn note(&self, line: impl AsRef<str>) {
        self.observer.report(Event::Note(line.as_ref()));
    }

    pub(crate) fn warn(&self, message: impl AsRef<str>) {
        self.observer.report(Event::Warning(message.as_ref()));
    }

    pub(crate) fn catch_interrupts(&self) {
        self.observer.catch_interrupts();
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.observer.is_interrupted()
    }

    /// Notes that the user's overdue jobs are being reconciled, so that this need not be done at the command's end.
    pub(crate) fn mark_reconciled(&self) {
        self.memory.has_reconciled.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_reconciled(&self) -> bool {
        self.memory.has_reconciled.load(Ordering::Relaxed)
    }

    /// Keeps hints that have just been read for the next [`Context::take_hints`], which spares reading them twice.
    pub(crate) fn keep_hints(&self, hints: Hints) {
        *self.memory.hints.lock().unwrap_or_else(PoisonError::into_inner) = Some(hints);
    }

    pub(crate) fn take_hints(&self) -> Hints {
        let kept = self.memory.hints.lock().unwrap_or_else(PoisonError::into_inner).take();
        kept.unwrap_or_else(|| Hints::load(&self.pool))
    }

    /// This release's helpers in the pool. They are put there if they are missing.
    pub(crate) fn helpers(&self) -> Result<&Helpers> {
        if let Some(helpers) = self.memory.helpers.get() {
            return Ok(helpers);
        }
        let helpers = Helpers::install(&self.pool)?;
        Ok(self.memory.helpers.get_or_init(|| helpers))
    }

    /// The one for this machine's processor type.
    pub(crate) fn helper(&self) -> Result<&Path> {
        Ok(&self.helpers()?.own)
    }

    /// The name that tells their release.
    pub(crate) fn helper_name(&self) -> Result<String> {
        Ok(self.helpers()?.release.clone())
    }

    /// Every host, disabled ones too.
    pub(crate) fn hosts(&self) -> Result<&[Host]> {
        let list = self.pool.path().join("hosts.txt");
        match &self.pool.settings.hosts[..] {
            [] => Err(Failure::usage("the pool has no hosts")
                .hint(format!("list them in {}, one a line", list.display()))),
            hosts => Ok(hosts),
        }
    }
}
