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

use std::io::{self, BufReader};
use std::process::{Command, Stdio};

use gpudibs_pool::{OsText, Pool, text};
use serde::{Deserialize, Serialize};

use crate::protocol::{self, Outcome, Start};
use crate::{entry, logind, sys};

#[derive(Serialize, Deserialize)]
struct Order {
    pool: OsText,
    host: String,
    start: Start,
}

/// Starts a supervisor and waits for its answer. It goes on whether or not the caller does.
pub fn start(pool: &Pool, host: &str, start: Start) -> Outcome {
    let order = Order { pool: OsText::new(pool.path()), host: host.into(), start };
    let outcome = entry::again_as(entry::SUPERVISE).and_then(|plain| {
        // A second supervisor is harmless: the claim decides.
        logind::in_scope(&plain)
            .and_then(|scoped| hand_over(scoped, &order).ok())
            .map_or_else(|| hand_over(plain, &order), Ok)
    });
    outcome.unwrap_or_else(|error| Outcome::Failed(format!("the supervisor did not start: {error}")))
}

fn hand_over(mut command: Command, order: &Order) -> io::Result<Outcome> {
    let (input, mut to_supervisor) = io::pipe()?;
    let (from_supervisor, output) = io::pipe()?;
    let mut child = command.stdin(input).stdout(output).stderr(Stdio::null()).spawn()?;
    drop(command);
    let sent = protocol::send(&mut to_supervisor, order);
    // This is only the parent that the supervisor leaves behind as it detaches.
    let status = child.wait()?;
    sent?;
    protocol::receive(&mut BufReader::new(from_supervisor))?
        .ok_or_else(|| io::Error::other(format!("it died without an answer ({status})")))
}

pub fn main() -> io::Result<()> {
    sys::detach()?;
    let Some(order) = protocol::receive::<Order>(&mut io::stdin().lock())? else {
        return Ok(());
    };
    let answer = |outcome: &Outcome| {
        // Whoever asked may be gone. The job runs all the same.
        let _ = protocol::send(&mut io::stdout(), outcome);
        sys::hang_up();
    };
    let launched = Pool::open(order.pool.as_path())
        .map_err(launch::Refusal::from)
        .and_then(|pool| launch::launch(pool, &order.host, &order.start));
    match launched {
        Ok(job) => {
            answer(&Outcome::Started { pid: job.leader.as_raw() });
            let exit = watch::watch(&job);
            finish::finish(job, exit);
        }
        Err(launch::Refusal(Outcome::Failed(why))) => answer(&Outcome::Failed(text::printable(&why))),
        Err(launch::Refusal(outcome)) => answer(&outcome),
    }
    Ok(())
}
