//! The supervisor: one small process for each job, and the one way to start one.
//!
//! It forks the job's leader, which waits. It then locks the GPUs, probes them again, claims the
//! attempt, and only then lets the leader go. At the end it writes `end.json`, releases the GPUs,
//! and writes the final `status`, in that order.

mod finish;
mod host_memory;
mod launch;
mod leader;
mod watch;

use std::io;

use gpudibs_pool::{OsText, Pool, fault, text};
use serde::{Deserialize, Serialize};

pub(crate) use self::leader::job_environment;
use crate::detach::{self, answer};
use crate::entry;
use crate::protocol::{Outcome, Start};

#[derive(Serialize, Deserialize)]
struct Order {
    pool: OsText,
    host: String,
    start: Start,
}

/// Starts a supervisor and waits for its answer. It goes on whether or not the caller does.
pub fn start(pool: &Pool, host: &str, start: Start) -> Outcome {
    let order = Order { pool: OsText::new(pool.path()), host: host.into(), start };
    let outcome = detach::start(entry::SUPERVISE, &order);
    outcome.unwrap_or_else(|error| Outcome::Failed(format!("the supervisor did not start: {error}")))
}

pub fn main() -> io::Result<()> {
    let order: Order = detach::take_order()?;
    let launched = Pool::open(order.pool.as_path())
        .map_err(launch::Refusal::from)
        .and_then(|pool| launch::launch(pool, &order.host, &order.start));
    match launched {
        Ok(job) => {
            fault::point("go", job.attempt.dir.path());
            answer(&Outcome::Started { pid: job.leader.as_raw() });
            let exit = watch::watch(&job);
            fault::point("reap", job.attempt.dir.path());
            finish::finish(job, exit);
        }
        Err(launch::Refusal(Outcome::Failed(why))) => answer(&Outcome::Failed(text::printable(&why))),
        Err(launch::Refusal(outcome)) => answer(&outcome),
    }
    Ok(())
}
