//! What every command works with: the library's client, and how to answer.

use std::io::{self, IsTerminal};
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpudibs_client::failure::Result;
use gpudibs_client::{Client, Event, Observer, pool_path};

use crate::{interrupt, output};

pub struct Session {
    client: Client,
    pub json: bool,
}

impl Session {
    /// `pool` is the value of `--pool`.
    pub fn find(pool: Option<PathBuf>, json: bool) -> Result<Session> {
        Session::open(&pool_path::find_or_make(pool, &Console)?, json)
    }

    pub fn open(pool: &Path, json: bool) -> Result<Session> {
        Ok(Session { client: Client::open(pool, Arc::new(Console))?, json })
    }
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

/// Prints the library's events on standard error, and tells it of Ctrl-C.
pub struct Console;

impl Observer for Console {
    fn report(&self, event: Event) {
        match event {
            Event::Note(line) => output::say(line),
            Event::Warning(message) => output::warn(message),
        }
    }

    fn catch_interrupts(&self) {
        interrupt::catch();
    }

    fn is_interrupted(&self) -> bool {
        interrupt::is_pressed()
    }

    fn progress_terminal(&self) -> Option<OwnedFd> {
        io::stderr().as_fd().try_clone_to_owned().ok().filter(IsTerminal::is_terminal)
    }
}
