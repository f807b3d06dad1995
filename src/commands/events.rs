//! `gpudibs events`

use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};

use gpudibs_client::failure::{Failure, Result};
use gpudibs_client::select;
use gpudibs_client::selection::Reading;
use gpudibs_client::watch::{JobEvent, JobWatch, NewJobs};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::options::SelectionArgs;
use crate::output;
use crate::session::Session;

/// How often the user's waiting jobs are listed, to find new ones.
const FIND_NEW: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(mut_arg("jobs", |jobs| jobs.required_unless_present(clap::builder::Resettable::Reset)))]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// Also follow the job on each line of standard input, and stay at least until that ends
    #[arg(long)]
    stdin: bool,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let (selection, mut watch) = (args.selection.get(), JobWatch::new(session)?);
    if !selection.is_empty() {
        let selected = selection.resolve(session, Reading::WholeSweep)?.jobs;
        selected.into_iter().try_for_each(|job| watch.add(job, &mut print))?;
    }
    let mut lines = args.stdin.then(read_lines);
    let mut new_jobs =
        (selection.is_empty() && !args.stdin).then(|| NewJobs::from_now(session)).transpose()?;
    let mut next_search = Instant::now();
    loop {
        if let Some(new_jobs) = new_jobs.as_mut().filter(|_| Instant::now() >= next_search) {
            new_jobs.take(session)?.into_iter().try_for_each(|job| watch.add(job, &mut print))?;
            next_search = Instant::now() + FIND_NEW;
        }
        while let Some(line) = lines.as_ref().map(Receiver::try_recv) {
            match line {
                Ok(line) => add_named(session, &mut watch, line.trim())?,
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => lines = None,
            }
        }
        if !watch.is_empty() {
            watch.look(&mut print)?;
        }
        let is_over = watch.is_empty() && lines.is_none() && new_jobs.is_none();
        if is_over || has_lost_reader_within(watch.pause()) {
            return Ok(0);
        }
    }
}

/// A word that names no job gets a line of its own, and the stream goes on.
fn add_named(session: &Session, watch: &mut JobWatch, word: &str) -> Result<()> {
    match select::job_or_sweep(session, word) {
        Ok(jobs) => jobs.into_iter().try_for_each(|job| watch.add(job, &mut print)),
        Err(failure) => print_failure(word, &failure),
    }
}

fn print(event: JobEvent) -> Result<()> {
    match event {
        JobEvent::State(job) => output::json_line(&job.object()),
        JobEvent::Unreadable(id, failure) => print_failure(id.as_str(), &failure),
    }
}

fn print_failure(job: &str, failure: &Failure) -> Result<()> {
    output::json_line(&failure.object(Some(job)))
}

/// The lines of standard input that are not blank. They are read in a thread, so that their writer never waits.
fn read_lines() -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        let lines = io::stdin().lock().split(b'\n').map_while(io::Result::ok);
        let words = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
        words.filter(|word| !word.trim().is_empty()).try_for_each(|word| sender.send(word))
    });
    lines
}

/// Sleeps, unless standard output is a pipe that nobody reads any more.
fn has_lost_reader_within(pause: Duration) -> bool {
    let stdout = io::stdout();
    let timeout = PollTimeout::try_from(pause).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], timeout).is_ok_and(|ready| ready > 0)
}
