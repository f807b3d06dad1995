//! How the library tells its caller what happens, and how the caller interrupts it.

use std::os::fd::OwnedFd;

use gpudibs_pool::error_log;

/// One line for people. It may hold control characters from other people's text.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    Note(&'a str),
    /// Something is amiss, and the work goes on. Each job of a sweep may cause the same warning.
    Warning(&'a str),
}

/// The library calls this from any thread.
pub trait Observer: Send + Sync {
    fn report(&self, event: Event);

    /// Work has begun that needs tidying if it is cut short. From now on, Ctrl-C should only set
    /// [`Observer::is_interrupted`].
    fn catch_interrupts(&self) {}

    fn is_interrupted(&self) -> bool {
        false
    }

    /// A terminal on which rsync may draw its progress.
    fn progress_terminal(&self) -> Option<OwnedFd> {
        None
    }
}

/// Writes warnings to the [error log](error_log), if this process keeps one, and ignores all else.
pub struct Silent;

impl Observer for Silent {
    fn report(&self, event: Event) {
        if let Event::Warning(message) = event {
            error_log::write(message);
        }
    }
}
