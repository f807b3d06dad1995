//! What went wrong in processes that have no terminal: runners, supervisors and background recovery.
//!
//! The log is in the [scratch folder](crate::scratch), since the shared disk may be the very thing that has failed.
//! Each user has one for each pool. It is two files of a fixed size, of which the older is overwritten.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Timestamp, digest, scratch, text};

const MOST_BYTES: u64 = 32 << 10;
const LONGEST_MESSAGE: usize = 500;
/// How far back [`recent`] looks, and how many lines it returns.
const RECENT: Duration = Duration::from_secs(24 * 3600);
const MOST_SHOWN: usize = 5;

/// This process's role, and its pool.
static OWNER: OnceLock<(&str, PathBuf)> = OnceLock::new();

/// The end of a log.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecentErrors {
    pub path: String,
    /// The oldest first.
    pub lines: Vec<String>,
}

/// From now on this process's errors are logged, under the name of its role. The first call counts.
pub fn start(role: &'static str, pool: &Path) {
    OWNER.get_or_init(|| (role, pool.into()));
}

/// Logs one line. A message that repeats the last one is left out, since a runner may meet one fault every second.
pub fn write(message: impl Display) {
    static LAST: Mutex<String> = Mutex::new(String::new());
    let Some((role, pool)) = OWNER.get() else { return };
    let message = text::clipped(&text::printable(&message.to_string()), LONGEST_MESSAGE);
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if *last != message {
        // There is nowhere else to report that the log cannot be written.
        let _ =
            path_for(pool).map(|path| append(&path, &format!("{} {role}: {message}\n", Timestamp::now())));
        *last = message;
    }
}

/// For a step whose failure does not stop the work.
pub trait OrLog<T> {
    /// Logs an error, after the words "cannot ACTION".
    fn or_log(self, action: &str) -> Option<T>;
}

impl<T, E: Display> OrLog<T> for Result<T, E> {
    fn or_log(self, action: &str) -> Option<T> {
        self.map_err(|error| write(format_args!("cannot {action}: {error}"))).ok()
    }
}

/// `None` if nothing has been logged on this machine in the last day.
pub fn recent(pool: &Path) -> Option<RecentErrors> {
    recent_in(&path_for(pool)?)
}

fn recent_in(path: &Path) -> Option<RecentErrors> {
    let text = [older(path), path.into()].map(|file| fs::read_to_string(file).unwrap_or_default()).concat();
    // Times in this format sort as text.
    let since = (Timestamp::now() - RECENT).to_string();
    let mut lines =
        Vec::from_iter(text.lines().rev().filter(|line| **line > *since).take(MOST_SHOWN).map(String::from));
    lines.reverse();
    (!lines.is_empty()).then(|| RecentErrors { path: path.display().to_string(), lines })
}

fn path_for(pool: &Path) -> Option<PathBuf> {
    // All spellings of a pool's path lead to one log.
    let pool = pool.canonicalize().unwrap_or_else(|_| pool.into());
    Some(scratch::open()?.join(&format!("errors-{}.log", digest(pool.as_os_str().as_encoded_bytes()))))
}

fn older(path: &Path) -> PathBuf {
    path.with_extension("log.old")
}

fn append(path: &Path, line: &str) -> io::Result<()> {
    if path.metadata().is_ok_and(|about| about.len() >= MOST_BYTES) {
        fs::rename(path, older(path))?;
    }
    File::options().append(true).create(true).open(path)?.write_all(line.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_stays_small_and_shows_only_the_last_lines_of_the_last_day() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("errors.log");
        append(&path, &format!("{} long ago\n", Timestamp::now() - 2 * RECENT)).unwrap();
        assert!(recent_in(&path).is_none());

        for number in 0..5000 {
            append(&path, &format!("{} fault {number}\n", Timestamp::now())).unwrap();
        }
        let bytes: u64 =
            folder.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(bytes < 2 * MOST_BYTES + 200, "{bytes}");
        let lines = recent_in(&path).unwrap().lines;
        assert!(
            lines.len() == MOST_SHOWN && lines[0].ends_with("4995") && lines[4].ends_with("4999"),
            "{lines:?}"
        );
    }
}
