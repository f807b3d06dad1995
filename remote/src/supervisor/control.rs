//! What a supervisor's threads share: the job's limits, and whether it is to be stopped.
//!
//! Nothing is done under the mutex that could wait for the disk. So a change of the limits either comes before the old
//! limit is up, or is told that it is too late.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpudibs_jobs::{Spec, Stop};
use gpudibs_pool::Pool;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub struct Limits {
    pub time_limit: Option<Duration>,
    /// How long after the job's start its stop begins. On Slurm that may be before the time limit.
    pub stops_after: Option<Duration>,
    pub idle_timeout: Option<Duration>,
}

impl Limits {
    pub fn of(pool: &Pool, spec: &Spec) -> Limits {
        Limits {
            time_limit: spec.time_limit(),
            stops_after: match spec.slurm {
                Some(_) => gpudibs_slurm::time_until_stop(pool, spec),
                None => spec.time_limit(),
            },
            idle_timeout: spec.idle_timeout_ms.map(Duration::from_millis),
        }
    }
}

pub struct Control(Mutex<State>);

struct State {
    limits: Limits,
    stop: Option<Stop>,
    /// The job's command has returned, or its stop has begun.
    is_ending: bool,
    is_over_memory: bool,
}

impl Control {
    pub fn new(limits: Limits) -> Control {
        Control(State { limits, stop: None, is_ending: false, is_over_memory: false }.into())
    }

    pub fn limits(&self) -> Limits {
        self.state().limits
    }

    pub fn stop(&self) -> Option<Stop> {
        self.state().stop.clone()
    }

    pub fn is_ending(&self) -> bool {
        self.state().is_ending
    }

    /// Has the main thread stop the job, unless that is ending already.
    pub fn ask_to_stop(&self, stop: Stop) {
        self.state().end(Some(stop));
        wake_main_thread();
    }

    /// As [`Control::ask_to_stop`], for a stop that its user has been promised. It decides the end in any case.
    pub fn impose(&self, stop: Stop) {
        let mut state = self.state();
        (state.stop, state.is_ending) = (Some(stop), true);
        wake_main_thread();
    }

    /// Has the job killed at once, even within a grace period.
    pub fn kill_for_memory(&self, limit_mb: u64) {
        self.state().is_over_memory = true;
        self.ask_to_stop(Stop::Memory(limit_mb));
    }

    pub fn is_over_memory(&self) -> bool {
        self.state().is_over_memory
    }

    /// For the main thread: notes that the job has exited or that its time is up. Returns whether it is ending.
    pub fn check(&self, has_exited: bool, elapsed: Duration) -> bool {
        let mut state = self.state();
        let Limits { time_limit, stops_after, .. } = state.limits;
        if has_exited {
            state.end(None);
        } else if stops_after.is_some_and(|after| elapsed >= after) {
            state.end(time_limit.map(Stop::TimeLimit));
        }
        state.is_ending
    }

    /// Lifts the limits while new ones are being recorded, as far as those are longer. Returns false if it is too late.
    pub fn make_room_for(&self, new: Limits) -> bool {
        let longer =
            |old: Option<Duration>, new: Option<Duration>| old.zip(new).map(|(old, new)| old.max(new));
        let State { limits, is_ending, .. } = &mut *self.state();
        limits.stops_after = longer(limits.stops_after, new.stops_after);
        limits.idle_timeout = longer(limits.idle_timeout, new.idle_timeout);
        !*is_ending
    }

    pub fn set_limits(&self, limits: Limits) {
        self.state().limits = limits;
        wake_main_thread();
    }

    /// Stops the job if its cards have been idle for its idle timeout.
    pub fn note_idle(&self, length: Duration) {
        let mut state = self.state();
        if let Some(limit) = state.limits.idle_timeout.filter(|&limit| length >= limit) {
            state.end(Some(Stop::Idle(limit)));
            wake_main_thread();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn end(&mut self, stop: Option<Stop>) {
        if !std::mem::replace(&mut self.is_ending, true) {
            self.stop = stop;
        }
    }
}

/// SIGCHLD only has the main thread look again.
fn wake_main_thread() {
    // A signal to one's own process cannot fail.
    let _ = kill(Pid::this(), Signal::SIGCHLD);
}
