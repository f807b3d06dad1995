//! A pre-emptible job's side of a pre-emption. Nobody signals another user's process, so its own supervisor stops it.

use gpudibs_jobs::{JobId, Stop};
use gpudibs_locks::{Guard, Life, Locks, PendingYield, Promises, Yielding};
use gpudibs_policy::YieldRequest;
use gpudibs_pool::{Result, Timestamp, text};

use super::control::Control;
use super::running_job::RunningJob;

#[derive(Default)]
pub struct Askers {
    /// The time of the machine's file of promises, when it was last read.
    seen: Option<Timestamp>,
}

impl Askers {
    /// Stops the job if a living asker wants it to give way. A call cannot reach a supervisor in a container with a
    /// network of its own, so without one the file is read if it has changed.
    pub fn answer(&mut self, job: &RunningJob, control: &Control, is_called: bool) -> Result<()> {
        let (locks, token) = (Locks::open_own(&job.pool)?, &job.heartbeat.token);
        let written_at = locks.promises_written_at();
        if std::mem::replace(&mut self.seen, written_at) == written_at && !is_called {
            return Ok(());
        }
        let is_asked = |promises: Promises| {
            let mut own = promises.jobs.iter().filter(|promise| promise.token == *token);
            own.any(|promise| matches!(promise.yielding, Some(Yielding::AskedAt(_))))
        };
        if !is_asked(locks.promises()?) {
            return Ok(());
        }
        let leaves_by = Timestamp::now() + job.spec.grace(&job.pool);
        if let Some(asker) =
            Guard::take(&job.pool)?.change_promises(|promises| accept(promises, token, leaves_by))?
        {
            let job_id = JobId::parse(&asker.job_id);
            let (user, short) =
                (text::clipped(&text::printable(&asker.user), 64), job_id.as_ref().map_or("", JobId::short));
            control.ask_to_stop(Stop::Preempted(format!("gave way to {user}'s job {short}")));
        }
        Ok(())
    }
}

/// Drops the requests to this job whose askers have died, and notes whether it leaves. Returns for whom it does.
fn accept(promises: &mut Promises, token: &str, leaves_by: Timestamp) -> Option<YieldRequest> {
    let names_me = |request: &&PendingYield| request.asked.victims.iter().any(|victim| victim == token);
    let has_died = |request: &PendingYield| request.machine.judge(|| request.process.is_gone()) == Life::Dead;
    promises.requests.retain(|request| !(names_me(&request) && has_died(request)));
    let asker = promises.requests.iter().find(names_me).map(|request| request.asked.clone());
    let own = promises.jobs.iter_mut().find(|promise| promise.token == token)?;
    own.yielding = Some(if asker.is_some() { Yielding::LeavesBy(leaves_by) } else { Yielding::Unasked });
    asker
}
