//! Measuring a job's use of its host's memory and processors, and killing a job that passes its `--mem`.
//!
//! Memory that the kernel can take back, as the pages of a file, does not count. Pages that several processes share,
//! as a loader's workers do after a fork, count once.

use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpudibs_jobs::HostUse;
use gpudibs_locks::{Held, capacity};
use gpudibs_pool::OrLog;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use procfs::process::{Stat, StatFlags};

use super::control::Control;
use super::running_job::RunningJob;
use crate::descendants;

/// The time between two measures of a job that this meter limits. For any other job it doubles from here on.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
/// Its longest, for a job whose use other jobs' starts go by, and for any other.
const PAUSE_WITH_PROMISE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
/// Processes that are smaller than this together, such as shells, are not worth a count of shared pages.
const SMALL_KB: u64 = 4096;

/// A new process with fewer page faults than this may still run in its parent's memory, as after `vfork`.
const FEW_FAULTS: u64 = 32;

pub struct HostMeter {
    /// The limit that this meter keeps, if no cgroup does.
    limit_mb: Option<u64>,
    /// The token under which the job's use is shown to other users, if it has a promise.
    token: Option<String>,
    cpu_seconds_before: f64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    used: HostUse,
    /// The most that one process has had in memory of files.
    files_mb: u64,
    shown: Option<(u64, UnixDatagram)>,
    is_over: bool,
}

/// One process's pages in memory.
#[derive(Default)]
struct Resident {
    own_kb: u64,
    files_kb: u64,
}

impl HostMeter {
    pub fn new(job: &RunningJob) -> HostMeter {
        HostMeter {
            limit_mb: job.memory_limit_mb().filter(|_| job.cgroup.is_none()),
            token: job.held.as_ref().is_some_and(Held::has_promise).then(|| job.heartbeat.token.clone()),
            cpu_seconds_before: of_ended_children().cpu_seconds,
            state: Mutex::default(),
        }
    }

    /// Reading a process that waits for the disk may hang, so the thread is never joined.
    pub fn start(self: &Arc<Self>, control: &Arc<Control>) {
        let (meter, control) = (self.clone(), control.clone());
        std::thread::Builder::new().spawn(move || meter.run(&control)).or_log("start a thread");
    }

    pub fn so_far(&self) -> HostUse {
        self.state().used
    }

    /// Call it when all of the job's processes have been reaped.
    pub fn finish(&self) -> HostUse {
        let (mut state, ended) = (self.state(), of_ended_children());
        (state.is_over, state.shown) = (true, None);
        HostUse {
            // The kernel knows the peak of the largest process even between two measures, but counts its files in.
            peak_ram_mb: state.used.peak_ram_mb.max(ended.peak_ram_mb.saturating_sub(state.files_mb)),
            cpu_seconds: rounded(ended.cpu_seconds - self.cpu_seconds_before),
        }
    }

    fn run(&self, control: &Control) {
        let longest = match (self.limit_mb, &self.token) {
            (Some(_), _) => SHORTEST_PAUSE,
            (None, Some(_)) => PAUSE_WITH_PROMISE,
            (None, None) => LONGEST_PAUSE,
        };
        let (mut pause, mut count_due_at) = (SHORTEST_PAUSE, Instant::now());
        while !self.state().is_over {
            let began = Instant::now();
            // A kill cannot be taken back, so it takes two measures.
            let mut is_above = |limit_mb: &u64| self.measure(&mut count_due_at) > *limit_mb;
            match self.limit_mb {
                Some(limit_mb) if is_above(&limit_mb) && is_above(&limit_mb) => {
                    control.kill_for_memory(limit_mb)
                }
                Some(_) => {}
                None => _ = self.measure(&mut count_due_at),
            }
            std::thread::sleep(pause.max(began.elapsed() * 10));
            pause = (pause * 2).min(longest);
        }
    }

    /// Returns the job's memory in megabytes, or more than that while it is surely within its limit. Counting shared
    /// pages takes long in a large job, so it is done only when needed, and otherwise for a hundredth of the time.
    fn measure(&self, count_due_at: &mut Instant) -> u64 {
        let members = descendants::of_myself().members;
        let sizes = Vec::from_iter(members.iter().map(resident));
        let sum_kb: u64 = sizes.iter().map(|size| size.own_kb).sum();
        let may_share = sum_kb - sizes.iter().map(|size| size.own_kb).max().unwrap_or(0) > SMALL_KB;
        let began = Instant::now();
        let used_mb = if !may_share {
            Some(sum_kb >> 10)
        } else if began >= *count_due_at || self.limit_mb.is_some_and(|limit_mb| sum_kb >> 10 > limit_mb) {
            let used_kb = count_shared_pages_once(&members, &sizes);
            *count_due_at = began + began.elapsed() * 100;
            Some(used_kb >> 10)
        } else {
            None
        };

        let ticks: i64 = members.iter().map(|it| (it.utime + it.stime) as i64 + it.cutime + it.cstime).sum();
        let living_seconds = ticks as f64 / procfs::ticks_per_second() as f64;
        let mut state = self.state();
        state.used.cpu_seconds =
            rounded(living_seconds + of_ended_children().cpu_seconds - self.cpu_seconds_before);
        state.used.peak_ram_mb = state.used.peak_ram_mb.max(used_mb.unwrap_or(0));
        state.files_mb = sizes.iter().map(|size| size.files_kb >> 10).fold(state.files_mb, u64::max);
        if let Some((token, mb)) = self.token.as_ref().zip(used_mb)
            && state.shown.as_ref().is_none_or(|(shown_mb, _)| *shown_mb != mb)
        {
            state.shown = capacity::show_memory(token, mb).map(|socket| (mb, socket));
        }
        used_mb.unwrap_or(sum_kb >> 10)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns the memory of these processes in kilobytes, and never more than they have. `sizes` were read before.
fn count_shared_pages_once(members: &[Stat], sizes: &[Resident]) -> u64 {
    let has_own_memory =
        |process: &Stat| process.minflt >= FEW_FAULTS || process.flags & StatFlags::PF_FORKNOEXEC.bits() == 0;
    let counted = members.iter().zip(sizes).filter(|(member, _)| has_own_memory(member));
    let shares =
        Vec::from_iter(counted.map(|(member, size)| (member, size, share_kb(member).unwrap_or(size.own_kb))));
    // What a process gives up during the count, as by its exit, is in the shares of those that are read after it.
    let kept = shares.into_iter().map(|(member, before, share_kb)| {
        share_kb.saturating_sub(before.own_kb.saturating_sub(resident(member).own_kb))
    });
    sizes.iter().map(|size| size.own_kb).fold(kept.sum(), u64::max)
}

fn resident(process: &Stat) -> Resident {
    let text = read(process, "status");
    let kb = |name| field(&text, name).unwrap_or(0);
    Resident { own_kb: kb("RssAnon:") + kb("RssShmem:"), files_kb: kb("RssFile:") }
}

/// The process's memory, with each shared page divided among those who have it.
fn share_kb(process: &Stat) -> Option<u64> {
    let text = read(process, "smaps_rollup");
    // Before Linux 5.3, only the sum with the pages of files is known.
    let with_files = || Some(field(&text, "Pss:")?.min(resident(process).own_kb));
    field(&text, "Pss_Anon:")
        .zip(field(&text, "Pss_Shmem:"))
        .map(|(own, shared)| own + shared)
        .or_else(with_files)
}

fn read(process: &Stat, file: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(format!("/proc/{}/{file}", process.pid)).unwrap_or_default())
        .into()
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// The peak of the largest process that has been reaped, and the time of all.
fn of_ended_children() -> HostUse {
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or(HostUse::default(), |usage| HostUse {
        peak_ram_mb: usage.max_rss() as u64 >> 10,
        cpu_seconds: (usage.user_time() + usage.system_time()).num_milliseconds() as f64 / 1000.0,
    })
}

fn rounded(seconds: f64) -> f64 {
    (seconds.max(0.0) * 100.0).round() / 100.0
}
