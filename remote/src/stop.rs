//! Stopping a job in waves. A trainer can save on TERM only while its loader workers and its `tee` still live.
//!
//! 1. TERM goes to the job's shells and the programs that they started, except one that reads a pipe from another
//!    process of the job.
//! 2. What a process leaves behind gets TERM once that process has gone, and everything does after two thirds of
//!    the grace period.
//! 3. KILL.
//!
//! A [warning](crate::warning) that the job catches can take the place of the first wave.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use gpudibs_jobs::{Warning, shell_text};
use gpudibs_locks::ProcessId;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Stat;

use crate::{descendants, warning};

/// How long the reader of a pipe gets to write out the rest, once nothing feeds it.
const DRAIN: Duration = Duration::from_millis(500);

pub struct Waves {
    began: Instant,
    grace: Duration,
    /// `launch.sh`, which leads the job's process group. It may start the command just as the stop begins.
    leader: Pid,
    signalled: HashSet<ProcessId>,
    /// It is to be tried in place of the first wave.
    warning: Option<Warning>,
    /// If the job has caught that: its processes that had a parent in it then. Until it is late or the job's command has
    /// returned, only those get TERM that have been left behind since.
    children_when_warned: Option<HashSet<ProcessId>>,
    /// Processes that are due for TERM but read from a pipe, each with when that pipe was last seen to have a writer.
    readers: HashMap<ProcessId, Instant>,
}

impl Waves {
    pub fn new(leader: Pid, grace: Duration) -> Waves {
        Waves {
            began: Instant::now(),
            grace,
            leader,
            signalled: HashSet::new(),
            readers: HashMap::new(),
            warning: None,
            children_when_warned: None,
        }
    }

    pub fn opened_by(self, warning: Option<&Warning>) -> Waves {
        Waves { warning: warning.cloned(), ..self }
    }

    pub fn end_grace(&mut self) {
        self.grace = Duration::ZERO;
    }

    pub fn is_past_grace(&self) -> bool {
        self.elapsed() >= self.grace
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// How long to wait before the next step.
    pub fn pause(&self) -> Duration {
        (self.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(200))
    }

    /// Signals those of the job's processes whose turn has come. `members` has each after its parent.
    pub fn step(&mut self, members: &[Stat]) {
        if self.is_past_grace() {
            return descendants::kill_all(members, self.leader);
        }
        let is_late = self.elapsed() >= self.grace * 2 / 3;
        let pids: HashSet<i32> = members.iter().map(|member| member.pid).collect();
        if self.warning.take().is_some_and(|warning| warning::send_if_caught(&warning, self.leader, members))
        {
            let children = members.iter().filter(|member| pids.contains(&member.ppid));
            self.children_when_warned = Some(children.map(ProcessId::from).collect());
        }
        self.children_when_warned.take_if(|_| !pids.contains(&self.leader.as_raw()));
        let (mut shells, mut due) = (HashSet::from([self.leader.as_raw()]), Vec::new());
        for member in members {
            let is_left_behind = !pids.contains(&member.ppid);
            let has_turn = match &self.children_when_warned {
                Some(children) => is_left_behind && children.contains(&member.into()),
                None => {
                    is_left_behind
                        || shells.contains(&member.ppid)
                        || self.readers.contains_key(&member.into())
                }
            };
            if self.signalled.contains(&member.into())
                || !(is_late || (has_turn && !self.is_reading(member, members)))
            {
                continue;
            }
            shells
                .extend(shell_text::is_shell(descendants::program_of(member).as_ref()).then_some(member.pid));
            due.push(member);
        }
        for member in &due {
            self.signalled.insert((*member).into());
            // It may have gone since the scan.
            let _ = kill(Pid::from_raw(member.pid), Signal::SIGTERM);
        }
        // A process that is stopped can neither end nor help its parent to.
        for member in
            members.iter().filter(|member| member.state == 'T' || due.iter().any(|it| it.pid == member.pid))
        {
            // The process may have gone since the scan.
            let _ = kill(Pid::from_raw(member.pid), Signal::SIGCONT);
        }
    }

    /// Whether its input is a pipe that another of the job's processes feeds, or did until moments ago.
    fn is_reading(&mut self, process: &Stat, members: &[Stat]) -> bool {
        if descendants::input_pipe(process).is_none() {
            return false;
        }
        let fed_at = self.readers.entry(process.into()).or_insert_with(Instant::now);
        if descendants::is_fed_by_another(process, members) {
            *fed_at = Instant::now();
        }
        fed_at.elapsed() < DRAIN
    }
}
