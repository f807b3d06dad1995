//! The pool's external allocator: a program that may reorder the cards that are safe to take, and no more.

use std::collections::{HashMap, HashSet};
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use gpudibs_locks::Locks;
use gpudibs_policy::{Card, Criteria};
use gpudibs_pool::{Allocator, Pool, duration, text};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::interrupt;

const VERSION: u64 = 1;
const MOST_OUTPUT: usize = 64 << 10;
const LONGEST_REASON: usize = 500;

#[derive(Deserialize)]
struct Answer {
    order: Vec<String>,
    reason: Option<String>,
}

pub struct Verdict {
    /// Each card's place by its UUID, the best first.
    pub places: HashMap<String, u32>,
    pub reason: Option<String>,
}

/// `candidates` come with their hosts, in the built-in order. An error says why that order stands.
pub fn consult(
    pool: &Pool,
    allocator: &Allocator,
    criteria: Criteria,
    candidates: &[(&str, &Card)],
) -> Result<Verdict, String> {
    let output = run(pool, allocator, question(pool, criteria, candidates).to_string())?;
    let Answer { order, reason } = serde_json::from_str(&text::decode(&output)).map_err(|error| {
        format!("its answer is not an order in JSON: {}", text::clipped(&error.to_string(), 200))
    })?;
    let asked: Vec<&String> = candidates.iter().map(|(_, card)| &card.gpu.uuid).collect();
    if order.len() != asked.len() || order.iter().collect::<HashSet<_>>() != asked.iter().copied().collect() {
        return Err("its order does not have each candidate's id exactly once".into());
    }
    if reason.as_ref().is_some_and(|reason| reason.chars().count() > LONGEST_REASON) {
        return Err(format!("its reason is longer than {LONGEST_REASON} characters"));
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

/// Nothing of the job's command or environment, nor its name, which comes from the command.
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

fn run(pool: &Pool, allocator: &Allocator, question: String) -> Result<Vec<u8>, String> {
    let (program, arguments) = allocator.command.split_first().ok_or("it has no command")?;
    let mut command =
        Command::new(if program.contains('/') { pool.path().join(program) } else { program.into() });
    let kept = ["PATH", "HOME", "LANG"].into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
    command.args(arguments).current_dir(pool.path()).env_clear().envs(kept).process_group(0);
    // Ctrl-C does not reach its group.
    interrupt::catch();
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    let outcome = hear(&mut child, question, allocator.timeout);
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    // One that is stuck on a disk outlives KILL.
    thread::spawn(move || child.wait());
    outcome
}

fn hear(child: &mut Child, question: String, timeout: Duration) -> Result<Vec<u8>, String> {
    let (deadline, late) =
        (Instant::now() + timeout, || format!("it did not finish in {}", duration::format(timeout)));
    child.stdin.take().map(|mut stdin| thread::spawn(move || stdin.write_all(question.as_bytes())));
    let (stdout, stderr) = (collect(child.stdout.take(), false), collect(child.stderr.take(), true));
    let gives_up = || interrupt::is_pressed() || Instant::now() > deadline;
    let output = loop {
        match stdout.recv_timeout(Duration::from_millis(20)) {
            Ok(output) => break output,
            Err(_) if gives_up() => return Err(late()),
            Err(_) => {}
        }
    };
    if output.len() > MOST_OUTPUT {
        return Err(format!("it printed more than {} KiB", MOST_OUTPUT >> 10));
    }
    loop {
        match child.try_wait().map_err(|error| error.to_string())? {
            Some(status) if status.success() => return Ok(output),
            Some(status) => {
                let said = stderr
                    .recv_timeout(Duration::from_millis(100))
                    .ok()
                    .and_then(|bytes| text::last_line(&bytes));
                return Err(said.map_or(status.to_string(), |line| format!("{line} ({status})")));
            }
            None if gives_up() => return Err(late()),
            None => thread::sleep(Duration::from_millis(1)),
        }
    }
}

/// Sends what came, at its end or a byte beyond the limit. With `drains`, the rest is read and dropped.
fn collect(pipe: Option<impl Read + Send + 'static>, drains: bool) -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let (mut pipe, mut bytes) = (pipe?, Vec::new());
        let _ = pipe.by_ref().take(MOST_OUTPUT as u64 + 1).read_to_end(&mut bytes);
        let _ = sender.send(bytes);
        drains.then(|| std::io::copy(&mut pipe, &mut std::io::sink()))
    });
    receiver
}
