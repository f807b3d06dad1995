//! The pool's external allocator: a program that may reorder the cards that are safe to take, and no more.

use std::collections::{HashMap, HashSet};
use std::process::Command;

use gpudibs_locks::Locks;
use gpudibs_policy::{Card, Criteria};
use gpudibs_pool::{Allocator, Pool, text};
use gpudibs_process::child::{Child, ChildError, Input};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::context::Context;

const VERSION: u64 = 1;
const MOST_OUTPUT: usize = 64 << 10;
const LONGEST_REASON: usize = 500;

#[derive(Deserialize)]
struct Answer {
    order: Vec<String>,
    reason: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum AllocatorError {
    #[error("it has no command")]
    NoCommand,
    #[error("cannot run {0}: {1}")]
    CannotRun(String, std::io::Error),
    #[error(transparent)]
    Child(#[from] ChildError),
    #[error("{0}")]
    Failed(String),
    #[error("its answer is not an order in JSON: {0}")]
    NotJson(String),
    #[error("its order does not have each candidate's id exactly once")]
    WrongOrder,
    #[error("its reason is longer than {LONGEST_REASON} characters")]
    LongReason,
}

pub struct Verdict {
    /// Each card's place by its UUID, the best first.
    pub places: HashMap<String, u32>,
    pub reason: Option<String>,
}

/// Asks the allocator to order `candidates`, which are cards with their hosts' names, in the built-in order.
pub fn consult(
    context: &Context,
    allocator: &Allocator,
    criteria: Criteria,
    candidates: &[(&str, &Card)],
) -> Result<Verdict, AllocatorError> {
    let output = run(context, allocator, question(&context.pool, criteria, candidates).to_string())?;
    let Answer { order, reason } = serde_json::from_str(&text::decode(&output))
        .map_err(|error| AllocatorError::NotJson(text::clipped(&error.to_string(), 200)))?;
    let asked: Vec<&String> = candidates.iter().map(|(_, card)| &card.gpu.uuid).collect();
    if order.len() != asked.len() || order.iter().collect::<HashSet<_>>() != asked.iter().copied().collect() {
        return Err(AllocatorError::WrongOrder);
    }
    if reason.as_ref().is_some_and(|reason| reason.chars().count() > LONGEST_REASON) {
        return Err(AllocatorError::LongReason);
    }
    let theirs: HashMap<&String, f64> =
        order.iter().zip(0..).map(|(uuid, place)| (uuid, f64::from(place))).collect();
    let blend = |(ours, uuid): (u32, &String)| {
        (f64::from(ours) + allocator.weight * (theirs[uuid] - f64::from(ours)), uuid.clone())
    };
    let mut blended: Vec<(f64, String)> = (0..).zip(asked).map(blend).collect();
    blended.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(Verdict { places: blended.into_iter().map(|(_, uuid)| uuid).zip(0..).collect(), reason })
}

/// The allocator's input. It leaves out the job's command, its environment, and its name, which comes from the command.
fn question(pool: &Pool, criteria: Criteria, candidates: &[(&str, &Card)]) -> Value {
    let candidate = |(host, card): &(&str, &Card)| json!({"id": card.gpu.uuid, "host": host, "gpu": card.gpu, "sharers": card.sharers.len(), "advice": card.advice});
    let bookings = Locks::open(pool).and_then(|locks| locks.all_bookings());
    json!({
        "version": VERSION,
        "request": {
            "user": criteria.asker.map(|asker| asker.user),
            "gpus": criteria.needs.gpus,
            "share_mb": criteria.needs.share_mb,
            "min_free_mem_mb": criteria.min_free_mb(),
            "strategy": criteria.strategy(),
            "time_limit_seconds": criteria.asker.and_then(|asker| Some(asker.time_limit?.as_secs())),
        },
        "candidates": candidates.iter().map(candidate).collect::<Vec<_>>(),
        "bookings": bookings.unwrap_or_default().0,
    })
}

fn run(context: &Context, allocator: &Allocator, question: String) -> Result<Vec<u8>, AllocatorError> {
    let pool = &context.pool;
    let (program, arguments) = allocator.command.split_first().ok_or(AllocatorError::NoCommand)?;
    let mut command =
        Command::new(if program.contains('/') { pool.path().join(program) } else { program.into() });
    let kept = ["PATH", "HOME", "LANG"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    command.args(arguments).current_dir(pool.path()).env_clear().envs(kept);
    // The allocator has its own process group, which Ctrl-C does not reach, so this process must stop it.
    context.catch_interrupts();
    let mut child = Child::capture(command, Input::Bytes(question.into()), MOST_OUTPUT)
        .map_err(|error| AllocatorError::CannotRun(program.clone(), error))?;
    let output = child.finish(allocator.timeout, || context.is_interrupted())?;
    // Kills any process that the allocator has left behind.
    child.kill();
    if output.is_success() {
        return Ok(output.stdout);
    }
    let status = output.status.unwrap_or_default();
    Err(AllocatorError::Failed(
        text::last_line(&output.stderr).map_or(status.to_string(), |line| format!("{line} ({status})")),
    ))
}
