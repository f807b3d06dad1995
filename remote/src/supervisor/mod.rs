//! The supervisor: one small process for each job, and the one way to start one.
//!
//! It forks the job's leader, which waits. Given its job, it locks the GPUs, probes them again, claims the
//! attempt, and only then lets the leader go. At the end it writes `end.json`, releases the GPUs,
//! and writes the final `status`, in that order.

mod allocation;
mod children;
mod control;
mod direct_leader;
mod file_watch;
mod finish;
mod gather;
mod give_way;
mod host_memory;
mod host_meter;
pub mod in_slurm;
mod launch;
mod launch_steps;
mod leader;
mod locking;
mod meter;
mod offer;
mod other_nodes;
mod output;
mod outsiders;
mod pinning;
mod requests;
mod running_job;
pub mod slurm_node;
mod starter;
mod watch;
pub mod watchdog;

use std::io;

use gpudibs_locks::Held;
use gpudibs_pool::{Pool, error_log, fault, text};
use gpudibs_process::{detach, fork_server, roles};
use gpudibs_protocol::{Start, StartOutcome};

use self::launch::Placement;
use self::launch_steps::NotStarted;
use self::leader::Leader;
use self::starter::{Place, SupervisorMessage};

pub use self::meter::sample;
pub use self::offer::acceptance_file;
pub use self::starter::{Standby, StandbySource, start};

pub(crate) fn main() -> io::Result<()> {
    let place: Place = detach::take_order()?;
    error_log::start(roles::SUPERVISE, place.pool.as_path());
    let pool = Pool::open(place.pool.as_path());
    pool.iter().for_each(launch::warm_up);
    if let Some(settings) = &place.forks_with_settings {
        // A passing fault, or a file caught in the middle of an edit, must not be handed down to every supervisor.
        if !pool.as_ref().is_ok_and(|pool| pool.pool_toml() == settings) {
            return Ok(());
        }
        fork_server::serve()?;
    }
    let leader = Leader::fork(place.pool.as_path());
    let start: Start = detach::next_order()?;
    if leader.as_ref().is_ok_and(Leader::has_died) {
        // Without an answer, the caller starts another supervisor.
        return Ok(());
    }
    let launch = || launch::launch(pool?, leader?, &place.host, &start.attempt, Placement::Locking(&start));
    let launched = launch();
    let answer = |outcome| detach::answer(&SupervisorMessage::Done(outcome));
    match launched {
        Ok(job) => {
            fault::point("go", job.attempt.dir.path());

            answer(StartOutcome::Started {
                pid: job.leader.as_raw(),
                lock: job.held.as_ref().and_then(Held::on_whole_card),
            });
            let exit = watch::watch(&job);
            fault::point("reap", job.attempt.dir.path());
            finish::finish(job, exit);
        }
        Err(NotStarted(StartOutcome::Failed(why))) => answer(StartOutcome::Failed(text::printable(&why))),
        Err(NotStarted(outcome)) => answer(outcome),
    }
    Ok(())
}
