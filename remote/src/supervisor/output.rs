//! Copying a job's output from pipes into its logs.
//!
//! A job that had the files themselves would wipe one with `>/dev/stderr`. The bytes pass through a second pipe,
//! and never through this process's memory, so that none dies with it. Only that second pipe waits on the disk.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gpudibs_jobs::{NodeFolder, Stream, files};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

const PIPE_BYTES: usize = 64 << 10;
/// After a pause this long, a log's end is looked up again: its user may have emptied it to make room.
const PAUSE: Duration = Duration::from_secs(1);
/// The epoll token for the end of the job. The tokens 0 and 1 are the two streams.
const END_OF_JOB: u64 = 2;

pub struct Output {
    channels: [Channel; 2],
    epoll: Epoll,
    file_mode: u32,
}

struct Channel {
    from_job: PipeReader,
    staged: (PipeReader, PipeWriter),
    log: File,
    /// Whether the log has been written to: ever, and since [`Output::logs_with_news`] was last called.
    is_used: AtomicBool,
    has_news: AtomicBool,
}

/// What the thread that copies keeps track of.
struct Progress {
    lengths: [u64; 2],
    looked_at: [Option<Instant>; 2],
    last_stream: Option<usize>,
    order: Option<File>,
    unsaved: Option<io::Error>,
}

impl Output {
    /// The two pipes for a job's output: this process's ends, and the job's.
    pub fn make_pipes() -> io::Result<([PipeReader; 2], [PipeWriter; 2])> {
        let ((stdout, to_stdout), (stderr, to_stderr)) = (io::pipe()?, io::pipe()?);
        Ok(([stdout, stderr], [to_stdout, to_stderr]))
    }

    pub fn open(
        folder: &NodeFolder,
        file_mode: u32,
        pipes: &[PipeReader; 2],
    ) -> Result<Output, Box<dyn std::error::Error>> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let open = |at: usize| -> Result<_, Box<dyn std::error::Error>> {
            let (log, from_job) =
                (folder.dir.append(Stream::BOTH[at].file(), file_mode)?, pipes[at].try_clone()?);
            // `splice` refuses a file that is open for appending.
            fcntl(&log, FcntlArg::F_SETFL(OFlag::empty()))?;
            epoll.add(&from_job, next_write(at))?;
            Ok(Channel { from_job, staged: io::pipe()?, log, is_used: false.into(), has_news: false.into() })
        };
        Ok(Output { channels: [open(0)?, open(1)?], epoll, file_mode })
    }

    pub fn used_logs(&self) -> impl Iterator<Item = &File> {
        self.channels.iter().filter(|channel| channel.is_used.load(Relaxed)).map(|channel| &channel.log)
    }

    pub fn logs_with_news(&self) -> impl Iterator<Item = &File> {
        self.channels
            .iter()
            .filter(|channel| channel.has_news.swap(false, Relaxed))
            .map(|channel| &channel.log)
    }

    /// For each stream, the pipes that hold what is not in its log yet, the older bytes first.
    pub fn pipes(&self) -> [[BorrowedFd<'_>; 2]; 2] {
        self.channels.each_ref().map(|channel| [channel.staged.0.as_fd(), channel.from_job.as_fd()])
    }

    /// Copies until `ended` is closed. Output that the disk does not take is dropped, and the job goes on.
    pub fn copy(&self, folder: &NodeFolder, ended: &PipeReader) -> io::Result<()> {
        self.epoll.add(ended, EpollEvent::new(EpollFlags::EPOLLIN, END_OF_JOB))?;
        let mut progress =
            Progress { lengths: [0; 2], looked_at: [None; 2], last_stream: None, order: None, unsaved: None };
        let (mut events, mut ended_at) = ([EpollEvent::empty(); 3], None);
        // A program outside the job may have been handed a pipe, and write to it for ever.
        while ended_at.is_none_or(|at: Instant| at.elapsed() < PAUSE * 10) {
            let timeout = if ended_at.is_some() { PollTimeout::ZERO } else { PollTimeout::NONE };
            // epoll lists the pipes in the order in which they were written to.
            let ready = match self.epoll.wait(&mut events, timeout) {
                Ok(0) => break,
                Err(Errno::EINTR) => continue,
                ready => ready?,
            };
            for event in &events[..ready] {
                if event.data() == END_OF_JOB {
                    self.epoll.delete(ended)?;
                    ended_at = Some(Instant::now());
                } else {
                    self.pass_on(event.data() as usize, folder, &mut progress)?;
                }
            }
        }
        progress.unsaved.map_or(Ok(()), Err)
    }

    fn pass_on(&self, at: usize, folder: &NodeFolder, progress: &mut Progress) -> io::Result<()> {
        let channel = &self.channels[at];
        let length = match splice(
            &channel.from_job,
            None,
            &channel.staged.1,
            None,
            16 * PIPE_BYTES,
            SpliceFFlags::SPLICE_F_NONBLOCK,
        ) {
            Ok(0) => return Ok(()),
            Err(Errno::EAGAIN | Errno::EINTR) => 0,
            length => length?,
        };
        self.epoll.modify(&channel.from_job, &mut next_write(at))?;
        if length == 0 {
            return Ok(());
        }
        if progress.last_stream.replace(at).is_some_and(|last| last != at) {
            progress.order =
                progress.order.take().or_else(|| folder.dir.append(files::LOG_ORDER, self.file_mode).ok());
            let line = format!("{} {}\n", progress.lengths[0], progress.lengths[1]);
            // Without this line, `logs --merge` still shows everything.
            let _ = progress.order.as_mut().map(|order| order.write_all(line.as_bytes()));
        }
        if progress.looked_at[at].is_none_or(|time| time.elapsed() > PAUSE) {
            progress.lengths[at] = (&channel.log).seek(SeekFrom::End(0)).unwrap_or(progress.lengths[at]);
            progress.looked_at[at] = Some(Instant::now());
        }
        match channel.write_staged(length) {
            Ok(()) => progress.lengths[at] += length as u64,
            Err(error) => progress.unsaved = Some(error),
        }
        [&channel.is_used, &channel.has_news].iter().for_each(|flag| flag.store(true, Relaxed));
        Ok(())
    }
}

impl Channel {
    /// Empties the second pipe, whether or not the log takes it all.
    fn write_staged(&self, mut length: usize) -> io::Result<()> {
        while length > 0 {
            let Ok(written @ 1..) =
                splice(&self.staged.0, None, &self.log, None, length, SpliceFFlags::empty())
            else {
                // Not every file system can splice.
                let mut bytes = vec![0; length];
                (&self.staged.0).read_exact(&mut bytes)?;
                return (&self.log).write_all(&bytes);
            };
            length -= written;
        }
        Ok(())
    }
}

fn next_write(stream: usize) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, stream as u64)
}
