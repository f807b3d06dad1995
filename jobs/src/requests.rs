//! `requests.d/`: what a running attempt's user has asked of its supervisor.
//!
//! `<n>` is a request, and `<n>.answer` its answer. Both are made by `link`. An asker who tires of waiting links the
//! answer [`Answer::Withdrawn`] itself, so each request is granted or not, and its asker knows which.

use std::time::{Duration, Instant};

use gpudibs_pool::{Dir, Result, polling, random_hex, record};
use nix::sys::signal::{Signal, kill};
use serde::{Deserialize, Serialize};

use crate::numbered::{self, count_numbered};
use crate::{Attempt, Claimant, NodeFolder, Stop, TimeChange, files};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SupervisorRequest {
    /// What is `None` stays as it is.
    Limits { time: Option<TimeChange>, idle_timeout_ms: Option<u64> },
    /// Takes the last change of the limits back, since another host of the job has refused it.
    UndoLimits,
    /// A job that asks for itself has saved already, and is not warned.
    Requeue { is_from_inside: bool },
}

impl SupervisorRequest {
    /// How long a supervisor gets to answer.
    pub const PATIENCE: Duration = Duration::from_secs(20);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "answer", rename_all = "snake_case")]
pub enum Answer {
    /// With the limits that the attempt has now.
    Granted {
        time_limit_ms: Option<u64>,
        idle_timeout_ms: Option<u64>,
    },
    Refused {
        why: String,
    },
    /// The supervisor did not answer in time, or the attempt ended first.
    Withdrawn,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Posted {
    /// Tells two equal requests apart.
    token: String,
    request: SupervisorRequest,
}

/// A request that has been made, and its place for an answer.
pub struct OpenRequest {
    pub request: SupervisorRequest,
    folder: Dir,
    number: u32,
}

impl OpenRequest {
    /// Returns the answer that stands, which is another if that came first.
    pub fn answer(&self, answer: &Answer) -> Result<Answer> {
        record::publish_once(&self.folder, &answer_file(self.number), answer)
    }
}

impl Attempt {
    /// Makes a request of the supervisor with this rank, and waits for the answer. Only on Slurm does a supervisor on
    /// another machine look for one.
    pub fn ask_supervisor(&self, rank: usize, request: SupervisorRequest) -> Result<Answer> {
        let refused = |why: &str| Ok(Answer::Refused { why: why.into() });
        let whole = match self.claimant()? {
            Some(Claimant::Run(run)) if run.terms.is_some() => run,
            Some(Claimant::Run(_)) => return refused("an earlier release of gpudibs has started it"),
            _ => return refused("it is not running"),
        };
        let Some(&run) = whole.parts().get(rank) else { return refused("it has no such node") };
        let has_ended = || -> Result<bool> {
            Ok(self.dir.has(files::END)?
                || (whole.spans_hosts() && self.node_ends()?.iter().any(|end| end.rank == rank)))
        };
        if has_ended()? {
            return Ok(Answer::Withdrawn);
        } else if run.holder.has_lost_supervisor() {
            return refused("its supervisor has died");
        }
        let further = (rank > 0).then(|| self.make_for_rank(rank)).transpose()?;
        let dir = &further.as_ref().unwrap_or(self).dir;
        let (posted, folder) =
            (Posted { token: random_hex(), request }, dir.ensure_child(files::REQUESTS, 0o755)?);
        let mut number = count_numbered(&folder)?;
        while !numbered::add(dir, files::REQUESTS, number, &posted)? {
            number += 1;
        }
        if let Some(pid) = run.holder.supervisor_here() {
            // A supervisor that has just exited does not answer, and the request is withdrawn.
            let _ = kill(pid, Signal::SIGHUP).and(kill(pid, Signal::SIGCONT));
        }
        let began = Instant::now();
        while began.elapsed() < SupervisorRequest::PATIENCE && !has_ended()? {
            if let Some(answer) = record::read(&folder, &answer_file(number))? {
                return Ok(answer);
            }
            polling::pause(began, Duration::from_millis(100));
            [&self.dir, &folder].into_iter().for_each(Dir::refresh);
        }
        OpenRequest { request, folder, number }.answer(&Answer::Withdrawn)
    }
}

impl NodeFolder {
    /// The requeue that the supervisor has granted, if any.
    pub(crate) fn granted_requeue(&self) -> Option<Stop> {
        let folder = self.dir.child(files::REQUESTS).ok()??;
        (0..count_numbered(&folder).ok()?).find_map(|number| {
            let Posted { request, .. } = record::read(&folder, &number.to_string()).ok()??;
            match (request, record::read(&folder, &answer_file(number)).ok()??) {
                (SupervisorRequest::Requeue { is_from_inside }, Answer::Granted { .. }) => {
                    Some(Stop::Requeue { is_from_inside })
                }
                _ => None,
            }
        })
    }

    /// The first request from `next` on that has no answer. Moves `next` on to it.
    pub fn open_request(&self, next: &mut u32) -> Result<Option<OpenRequest>> {
        let has_any = self.dir.has(files::REQUESTS)?;
        let Some(folder) = has_any.then(|| self.dir.child(files::REQUESTS)).transpose()?.flatten() else {
            return Ok(None);
        };
        while folder.has(&answer_file(*next))? {
            *next += 1;
        }
        let posted = record::read::<Posted>(&folder, &next.to_string())?;
        Ok(posted.map(|Posted { request, .. }| OpenRequest { request, folder, number: *next }))
    }
}

fn answer_file(number: u32) -> String {
    format!("{number}.answer")
}
