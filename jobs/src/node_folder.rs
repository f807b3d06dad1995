//! The files that one node of an attempt writes: its logs, its pid, its exit code and its usage.
//!
//! The first node has them in the attempt's own folder. Each further host of a job across hosts has `nodes.d/<rank>/`.

use std::io::{Read, Seek, SeekFrom};
use std::sync::OnceLock;

use gpudibs_pool::{Dir, Result, Timestamp, account, record};

use crate::{Status, Usage, files};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

    pub fn file(self) -> &'static str {
        match self {
            Stream::Stdout => files::STDOUT,
            Stream::Stderr => files::STDERR,
        }
    }
}

#[derive(Debug)]
pub struct NodeFolder {
    pub dir: Dir,
    pub(crate) owner: u32,
    draft_exit_code: OnceLock<i32>,
}

impl NodeFolder {
    pub(crate) fn new(dir: Dir, owner: u32) -> NodeFolder {
        NodeFolder { dir, owner, draft_exit_code: OnceLock::new() }
    }

    /// The folder of the node with this rank, given that of the first. Until it has been made, nothing is found in it.
    pub fn of_rank(&self, rank: usize) -> Result<NodeFolder> {
        let name = rank.to_string();
        let dir = match rank {
            0 => Some(self.dir.duplicate()?),
            _ => self.dir.child(files::NODES)?.map(|nodes| nodes.child(&name)).transpose()?.flatten(),
        };
        let missing = || self.dir.deleted_child(files::NODES).deleted_child(&name);
        Ok(NodeFolder::new(dir.unwrap_or_else(missing), self.owner))
    }

    /// As [`NodeFolder::of_rank`], for a further node's own supervisor.
    pub fn make_for_rank(&self, rank: usize) -> Result<NodeFolder> {
        Ok(NodeFolder::new(
            self.dir.ensure_child(files::NODES, 0o755)?.ensure_child(&rank.to_string(), 0o755)?,
            self.owner,
        ))
    }

    /// The attempt's user, taken from the folder's owner, which unlike `job.json` cannot be forged.
    pub fn user(&self) -> String {
        account::name_of(self.owner)
    }

    pub fn is_mine(&self) -> bool {
        self.owner == account::my_uid()
    }

    /// When one of its files was written, by the same clock as the times of the job's own files.
    pub fn written_at(&self, name: &str) -> Option<Timestamp> {
        Some(self.dir.stat(name).ok()??.modified)
    }

    /// The attempt's GPU usage. `None` until there has been a sample.
    pub fn usage(&self) -> Option<Usage> {
        record::read(&self.dir, files::USAGE).ok()?
    }

    pub fn set_usage(&self, usage: &Usage) -> Result<()> {
        self.dir.replace_unsynced(files::USAGE, &record::encode(usage))
    }

    pub fn status_word(&self) -> Option<Status> {
        self.word(files::STATUS)?.parse().ok()
    }

    pub fn set_status(&self, status: Status) -> Result<()> {
        self.dir.replace_unsynced(files::STATUS, format!("{status}\n").as_bytes())
    }

    pub fn set_running(&self, pid: i32) -> Result<()> {
        self.dir.replace_unsynced(files::PID, format!("{pid}\n").as_bytes())?;
        self.set_status(Status::Running)
    }

    /// What `launch.sh` recorded, whether or not it has been published.
    pub fn exit_code(&self) -> Option<i32> {
        // The draft is renamed to `exit_code`, so reading the draft first cannot miss both.
        self.draft_exit_code().or_else(|| self.number(files::EXIT_CODE))
    }

    /// It is written once, so it need not be read twice.
    fn draft_exit_code(&self) -> Option<i32> {
        self.draft_exit_code.get().copied().or_else(|| {
            self.number(files::DRAFT_EXIT_CODE).map(|code| *self.draft_exit_code.get_or_init(|| code))
        })
    }

    /// Makes sure that `exit_code` exists. It need not be synced, since `end.json` is and has the code too.
    pub(crate) fn publish_exit_code(&self, code: i32) -> Result<()> {
        if self.draft_exit_code() == Some(code) {
            return self.dir.rename(files::DRAFT_EXIT_CODE, &self.dir, files::EXIT_CODE);
        }
        if self.number(files::EXIT_CODE).is_some() {
            return Ok(());
        }
        self.dir.remove(files::DRAFT_EXIT_CODE)?;
        self.dir.replace_unsynced(files::EXIT_CODE, format!("{code}\n").as_bytes())
    }

    /// When `launch.sh` recorded the exit code.
    pub fn exited_at(&self) -> Option<Timestamp> {
        [files::EXIT_CODE, files::DRAFT_EXIT_CODE].into_iter().find_map(|name| self.written_at(name))
    }

    pub fn tail(&self, stream: Stream) -> Vec<u8> {
        self.tail_of(stream.file())
    }

    /// The last 256 KB of a log, which has room for a long stack trace.
    pub fn tail_of(&self, name: &str) -> Vec<u8> {
        const LENGTH: u64 = 256 << 10;
        let read = || {
            let mut file = self.dir.open_file(name).ok()??;
            file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(LENGTH))).ok()?;
            let mut tail = Vec::new();
            file.take(LENGTH).read_to_end(&mut tail).ok()?;
            Some(tail)
        };
        read().unwrap_or_default()
    }

    /// Reads a file that holds one number. Without its newline the number may be half written, and is ignored.
    fn number(&self, name: &str) -> Option<i32> {
        self.word(name)?.strip_suffix('\n')?.parse().ok()
    }

    fn word(&self, name: &str) -> Option<String> {
        String::from_utf8(self.dir.read(name, 64).ok()??).ok()
    }
}
