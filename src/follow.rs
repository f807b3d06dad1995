//! Copying a job's two logs to this process's two streams, through its wait and its retries.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use gpudibs_jobs::{Attempt, Stream};
use gpudibs_pool::{WithPath, text};

use crate::context::Context;
use crate::failure::Result;
use crate::job::{Job, place};
use crate::output;
use crate::tend::Vigil;

const CHUNK: usize = 64 << 10;
/// How many looks NUL bytes get to turn into text.
const NUL_PATIENCE: u32 = 10;

pub struct Follower {
    pub job: Job,
    logs: Option<Logs>,
    vigil: Vigil,
    was_queued: bool,
}

impl Follower {
    /// Unless it `copies`, it only waits.
    pub fn new(job: Job, lines: Option<u64>, copies: bool) -> Result<Follower> {
        let logs = copies.then(|| Logs::open(&job.attempt, lines)).transpose()?;
        Ok(Follower { was_queued: job.is_queued(), job, logs, vigil: Vigil::new() })
    }

    /// Copies what is new. Returns whether the job has ended, and all has been copied.
    pub fn catch_up(&mut self) -> Result<bool> {
        loop {
            let is_over = self.catch_up_with_attempt()?;
            let Some(next) = self.job.retried()? else { return Ok(is_over && self.job.is_finished()) };
            let why = self.job.retry_after.as_ref().and_then(|end| end.reason.as_deref()).unwrap_or_default();
            output::say(format!(
                "attempt {} did not succeed: {why}; attempt {} is queued",
                self.job.attempt.id.number, next.attempt.id.number
            ));
            *self = Follower { was_queued: true, ..Follower::new(next, None, self.logs.is_some())? };
        }
    }

    /// As [`Follower::catch_up`], for this attempt alone.
    pub fn catch_up_with_attempt(&mut self) -> Result<bool> {
        let job = &mut self.job;
        job.look()?;
        if let Some(run) = job.state.run().filter(|_| self.was_queued) {
            output::say(format!("started on {}", place(run)));
            self.was_queued = false;
        }
        let is_over = job.is_finished() || job.retry_after.is_some();
        self.logs.iter_mut().try_for_each(|logs| logs.copy(&job.attempt, is_over))?;
        Ok(is_over)
    }

    pub fn pause(&mut self, context: &Context) {
        self.vigil.pause(context, std::slice::from_ref(&self.job));
    }
}

pub struct Logs {
    cursors: [Cursor; 2],
}

struct Cursor {
    stream: Stream,
    offset: u64,
    waits: u32,
}

impl Logs {
    /// From the start, or from the last `lines` of each stream.
    pub fn open(attempt: &Attempt, lines: Option<u64>) -> Result<Logs> {
        let mut cursors = Stream::BOTH.map(|stream| Cursor { stream, offset: 0, waits: 0 });
        for cursor in &mut cursors {
            if let Some((lines, file)) = lines.zip(attempt.dir.open_file(cursor.stream.file())?) {
                cursor.offset =
                    start_of_last(&file, lines).with_path("read", attempt.dir.join(cursor.stream.file()))?;
            }
        }
        Ok(Logs { cursors })
    }

    /// Copies what is new. Until the job `is_over`, what may not be written yet is held back.
    pub fn copy(&mut self, attempt: &Attempt, is_over: bool) -> Result<()> {
        self.cursors.iter_mut().try_for_each(|cursor| cursor.copy(attempt, is_over))
    }
}

impl Cursor {
    fn copy(&mut self, attempt: &Attempt, is_over: bool) -> Result<()> {
        // Only opening a file anew makes NFS look for more.
        let Some(file) = attempt.dir.open_file(self.stream.file())? else {
            return Ok(());
        };
        let path = attempt.dir.join(self.stream.file());
        let end = file.metadata().with_path("read", &path)?.len();
        let trusts_nul = is_over || self.waits >= NUL_PATIENCE;
        let mut buffer = vec![0; CHUNK];
        while self.offset < end {
            let length = file.read_at(&mut buffer, self.offset).with_path("read", &path)?;
            // On NFS, later bytes can reach the server first, and the gap reads as NUL.
            let sure = buffer[..length].iter().position(|&byte| byte == 0 && !trusts_nul).unwrap_or(length);
            self.write(&buffer[..sure], attempt.is_mine())?;
            self.offset += sure as u64;
            if sure == 0 {
                self.waits += 1;
                return Ok(());
            }
            self.waits = 0;
        }
        Ok(())
    }

    fn write(&self, bytes: &[u8], is_mine: bool) -> Result<()> {
        let tamed;
        let mut bytes = bytes;
        if !is_mine {
            tamed = String::from_utf8_lossy(bytes)
                .replace(|c: char| text::steers(c) && !"\n\r\t".contains(c), "");
            bytes = tamed.as_bytes();
        }
        output::written(match self.stream {
            Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Stream::Stderr => io::stderr().write_all(bytes),
        })
    }
}

/// The end of a log as lines to show. Of one that a progress bar has rewritten, only the last state is kept.
pub fn last_lines(tail: &[u8], most: usize) -> Vec<String> {
    let tail = anstream::adapter::strip_str(&String::from_utf8_lossy(tail)).to_string();
    let lines: Vec<&str> =
        tail.trim_end().lines().filter_map(|line| line.trim_end_matches('\r').rsplit('\r').next()).collect();
    lines[lines.len().saturating_sub(most)..].iter().map(|line| text::printable(line)).collect()
}

/// Reads backwards, so a huge log costs no more than a small one.
fn start_of_last(file: &File, lines: u64) -> io::Result<u64> {
    let length = file.metadata()?.len();
    if lines == 0 {
        return Ok(length);
    }
    // A newline at the very end starts no line.
    let (mut end, mut left) = (length.saturating_sub(1), lines);
    let mut buffer = vec![0; CHUNK];
    while end > 0 {
        let start = end.saturating_sub(CHUNK as u64);
        let chunk = &mut buffer[..(end - start) as usize];
        file.read_exact_at(chunk, start)?;
        for (at, _) in chunk.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            left -= 1;
            if left == 0 {
                return Ok(start + at as u64 + 1);
            }
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_found_with_or_without_a_final_newline_and_across_chunks() {
        let long = format!("a\n{}\nc\n", "b".repeat(2 * CHUNK));
        for (text, lines, start) in
            [("a\nb\n", 1, 2), ("a\nb", 1, 2), ("a\nb\n", 5, 0), ("a\n", 0, 2), ("", 1, 0), (&long, 2, 2)]
        {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(text.as_bytes()).unwrap();
            assert_eq!(start_of_last(&file, lines).unwrap(), start);
        }
    }
}
