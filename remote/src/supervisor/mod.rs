//! The supervisor: one small process for each job, and the one way to start one.
//!
//! It forks the job's leader, which waits. It then locks the GPUs, probes them again, claims the
//! attempt, and only then lets the leader go. At the end it writes `end.json`, releases the GPUs,
//! and writes the final `status`, in that order.

mod caller;
mod claim;
mod finish;
mod host_memory;
pub(crate) mod in_slurm;
mod launch;
mod leader;
mod locking;
mod meter;
pub(crate) mod node;
mod output;
mod watch;
pub(crate) mod watchdog;

use std::io;

use gpudibs_pool::{Pool, fault, text};

use self::caller::Place;
pub(crate) use self::caller::Word;
pub(crate) use self::caller::{Standby, start};
pub use self::claim::claim;
pub(crate) use self::leader::job_environment;
pub(crate) use self::meter::sample;
use crate::detach;
use crate::protocol::{Outcome, Start};

pub(crate) fn main() -> io::Result<()> {
    let place: Place = detach::take_order()?;
    let pool = Pool::open(place.pool.as_path());
    let _ = pool.as_ref().map(launch::warm_up);
    let start: Start = detach::next_order()?;
    let launched = pool
        .map_err(launch::Refusal::from)
        .and_then(|pool| launch::launch(pool, &place.host, &start.attempt, launch::Placing::Locking(&start)));
    let answer = |outcome| detach::answer(&Word::Done(outcome));
    match launched {
        Ok(job) => {
            fault::point("go", job.attempt.dir.path());

            answer(Outcome::Started { pid: job.leader.as_raw() });
            let exit = watch::watch(&job);
            fault::point("reap", job.attempt.dir.path());
            finish::finish(job, exit);
        }
        Err(launch::Refusal(Outcome::Failed(why))) => answer(Outcome::Failed(text::printable(&why))),
        Err(launch::Refusal(outcome)) => answer(outcome),
    }
    Ok(())
}
