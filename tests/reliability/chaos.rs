//! Four users work over ssh while processes are killed, connections dropped and file calls failed.
//! The seed fixes what is tried, though not how the processes interleave. Needs root.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::checker::{CALLED_DEAD, DOUBLE_BOOKED, RAN_TWICE, RAN_UNCLAIMED};
use crate::harness::faults::{ACTS, Fate, Faults, Step, role_of};
use crate::harness::*;

const HOSTS: [&str; 3] = ["a", "b", "c"];
/// A user with more jobs waiting only looks at them.
const BACKLOG: usize = 12;

/// `GPUDIBS_TEST_JOBS` and `GPUDIBS_TEST_SEED` make it longer, or another.
#[test]
fn the_promises_hold() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (jobs, seed) = (number("GPUDIBS_TEST_JOBS", 300), number("GPUDIBS_TEST_SEED", 1));
    let chaos = Chaos::new(seed as u64, |_| None);
    let pace = Pace { jobs_per_fault: 3, longest_job_ms: 200, ms_more_per_rank: 100, jobs_per_wide_job: 12 };
    // Chance decides how many updates find their job unfinished, so the run goes on until it has had everything.
    chaos.rage(pace, || {
        let accepted = chaos.accepted.lock().unwrap().len();
        accepted >= jobs && chaos.has_had_everything(jobs) || accepted >= 10 * jobs
    });
    assert!(chaos.has_had_everything(jobs), "too few bookings, updates or faults");
    let (lab, accepted) = (&chaos.lab, chaos.accepted.lock().unwrap());
    let users = USERS.map(|uid| move |arguments: &str| lab.command_as(uid, arguments));
    let is_at_rest = lab.recover(&users.each_ref().map(|user| user as &dyn Fn(&str) -> Command));
    assert!(is_at_rest, "{:#?}", (lab.judge(&accepted), lab.processes()));
    eventually("the bookings are over", || users[0]("bookings").run().stdout.is_empty());
    users[0]("clean-locks").run().ok();
    let bookings = chaos.bookings.lock().unwrap();
    assert_eq!(checker::judge_bookings(&lab.path("pool"), &bookings), [""; 0]);
    println!("{} bookings", bookings.len());
    let updates = chaos.updates.lock().unwrap();
    assert_eq!(checker::judge_updates(&lab.path("pool"), &lab.path("records"), &updates), [""; 0]);
    println!("{} updates", updates.len());

    let (verdict, total) = (lab.judge(&accepted), chaos.fault_count());
    let faults = &chaos.dice.lock().unwrap().faults;
    println!(
        "{} jobs, {} runs, {} with exit code 0; not pruned: {:?}\n{total} faults: {faults:?}",
        accepted.len(),
        verdict.runs,
        verdict.successes,
        verdict.ends
    );
    assert!(verdict.assert_clean().successes >= jobs / 2);
}

#[test]
fn a_claim_of_too_few_cards_after_an_update_is_a_breach_only_if_the_job_ran() {
    let lab = Lab::with_one_gpu().with_witness();
    std::fs::create_dir_all(lab.path("pool/jobs/j")).unwrap();
    lab.write("pool/jobs/j/claim.json", r#"{"started_at": "2027-01-01T00:00:01Z", "gpus": [{}]}"#);
    let updates = [("j".into(), "--gpus 3", "2027-01-01T00:00:00Z".into())];
    let breaches = || checker::judge_updates(&lab.path("pool"), &lab.path("records"), &updates).len();
    assert_eq!(breaches(), 0);
    lab.write("records/j+a+1", "started\n");
    assert_eq!(breaches(), 1);
}

#[test]
fn without_the_guard_the_checker_finds_a_card_with_two_jobs() {
    finds(DOUBLE_BOOKED, |step| step.is("guard").then_some(Fate::Skip));
}

/// What is left is to look for a claim and then to write one.
#[test]
fn without_the_claim_the_checker_finds_an_attempt_that_ran_twice() {
    finds(RAN_TWICE, |step| {
        let _ = (step.name == "link jobs/*/claim.json").then(|| std::fs::remove_file(&step.path));
        None
    });
}

/// The cards of a host that has made its offer are let go.
#[test]
fn without_an_offerer_keeping_its_cards_the_checker_finds_a_card_with_two_jobs() {
    finds_among(DOUBLE_BOOKED, 2, |step| {
        let is_offer = step.name == "link jobs/*/rounds.d/*" && step.path.extension().is_some();
        let locks =
            std::fs::read_dir(step.path.ancestors().nth(4).filter(|_| is_offer)?.join("locks")).ok()?;
        for path in locks.flatten().map(|entry| entry.path()) {
            let lock: serde_json::Value =
                serde_json::from_slice(&std::fs::read(&path).unwrap_or_default()).unwrap_or_default();
            let _ = (lock["holder"]["supervisor"]["pid"] == step.pid).then(|| std::fs::remove_file(path));
        }
        None
    });
}

/// Those whom a *go* lists run whatever the claim and the file `cancel` say, and a cancel has time to come between.
#[test]
fn without_one_claim_for_all_nodes_the_checker_finds_a_run_that_no_claim_names() {
    finds_among(RAN_UNCLAIMED, 1, |step| match step.name.as_str() {
        "link jobs/*/rounds.d/*" => Some(Fate::Delay(Duration::from_millis(500))),
        _ => step.is("obey-claim").then(|| {
            let _ = std::fs::remove_file(step.path.join("cancel"));
            Fate::Skip
        }),
    });
}

#[test]
fn without_awaiting_every_node_the_checker_finds_one_that_outlived_its_attempt() {
    finds_among(CALLED_DEAD, 1, |step| step.is("await-nodes").then_some(Fate::Skip));
}

fn finds(breach: &str, sabotage: fn(&Step) -> Option<Fate>) {
    finds_among(breach, u8::MAX, sabotage);
}

fn finds_among(breach: &str, jobs_per_wide_job: u8, sabotage: fn(&Step) -> Option<Fate>) {
    let chaos = Chaos::new(1, sabotage);
    let is_found = || chaos.lab.judge(&[]).breaches.iter().any(|found| found.starts_with(breach));
    // Two jobs meet sooner on a card if they stay longer, and a node outlives an early end only if it lags enough.
    let pace = Pace { jobs_per_fault: 1, longest_job_ms: 900, ms_more_per_rank: 900, jobs_per_wide_job };
    chaos.rage(pace, || is_found() || chaos.accepted.lock().unwrap().len() > 3000);
    chaos.lab.end_all();
    println!("after {} jobs", chaos.accepted.lock().unwrap().len());
    assert!(is_found());
}

#[derive(Clone, Copy)]
struct Pace {
    jobs_per_fault: usize,
    longest_job_ms: u16,
    /// How much longer each node of a job across hosts works than the one before.
    ms_more_per_rank: u16,
    /// One submit in so many is of jobs across hosts.
    jobs_per_wide_job: u8,
}

struct Chaos {
    _faults: Faults,
    lab: Lab,
    dice: Arc<Mutex<Dice>>,
    accepted: Mutex<Vec<String>>,
    bookings: Mutex<Vec<(serde_json::Value, String)>>,
    updates: Mutex<Vec<(String, &'static str, String)>>,
}

struct Dice {
    rng: Rng,
    /// What awaits some process at one of its next steps.
    armed: Option<(&'static str, Fate)>,
    /// How many of each kind have struck.
    faults: BTreeMap<String, usize>,
}

impl Dice {
    fn count(&mut self, kind: &str) {
        *self.faults.entry(kind.into()).or_default() += 1;
    }

    fn decide(&mut self, step: &Step) -> Fate {
        let fits = |fate: Fate| match fate {
            Fate::Lie(_) => step.is("link"),
            Fate::Fail(Errno::EDQUOT) => step.is("sync"),
            _ => step.commits() && step.name.contains('/'),
        };
        if let Some((kind, fate)) = self.armed.take_if(|(_, fate)| fits(*fate) && self.rng.u8(..8) == 0) {
            self.count(kind);
            return fate;
        }
        // Machines stall, and races need the room: most of all between a look and the act that rests on it.
        match step.name.as_str() {
            "remove locks/*" => Fate::Delay(Duration::from_millis(self.rng.u64(..400))),
            _ if step.commits() && self.rng.u8(..40) == 0 => {
                Fate::Delay(Duration::from_millis(self.rng.u64(..60)))
            }
            _ => Fate::Go,
        }
    }
}

impl Chaos {
    fn new(seed: u64, sabotage: fn(&Step) -> Option<Fate>) -> Chaos {
        let lab = Lab::new(&HOSTS.map(|host| (host, &[24; 3][..]))).with_witness().with_accounts();
        let mut lab = lab.over_ssh("KexAlgorithms curve25519-sha256\nMaxStartups 100");
        lab.set("bookings.assumed_time = '300ms'");
        lab.share_keys();
        let dice =
            Arc::new(Mutex::new(Dice { rng: Rng::with_seed(seed), armed: None, faults: BTreeMap::new() }));
        let shared = dice.clone();
        let faults =
            Faults::serve(&lab, &[&ACTS[..], &["obey-claim", "await-nodes"]].concat(), move |step| {
                sabotage(step).unwrap_or_else(|| shared.lock().unwrap().decide(step))
            });
        Chaos {
            _faults: faults,
            lab,
            dice,
            accepted: Mutex::default(),
            bookings: Mutex::default(),
            updates: Mutex::default(),
        }
    }

    fn fault_count(&self) -> usize {
        self.dice.lock().unwrap().faults.values().sum()
    }

    fn has_had_everything(&self, jobs: usize) -> bool {
        self.fault_count() >= jobs / 5
            && !self.bookings.lock().unwrap().is_empty()
            && !self.updates.lock().unwrap().is_empty()
    }

    fn rage(&self, pace: Pace, is_enough: impl Fn() -> bool) {
        let fork = || self.dice.lock().unwrap().rng.fork();
        let (stop, mut rng) = (AtomicBool::new(false), fork());
        std::thread::scope(|scope| {
            let stop = &stop;
            let users = USERS
                .map(|uid| (uid, fork()))
                .map(|(uid, rng)| scope.spawn(move || self.work(uid, rng, pace, stop)));
            while !is_enough() && !users.iter().any(|user| user.is_finished()) {
                if self.fault_count() * pace.jobs_per_fault < self.accepted.lock().unwrap().len() {
                    self.strike(&mut rng);
                }
                sleep(Duration::from_millis(rng.u64(..100)));
            }
            stop.store(true, Relaxed);
        });
        self.dice.lock().unwrap().armed = None;
    }

    fn work(&self, uid: u32, mut rng: Rng, pace: Pace, stop: &AtomicBool) {
        let mut mine: Vec<String> = Vec::new();
        let mut last_news = std::time::Instant::now();
        while !stop.load(Relaxed) {
            let recent = rng.choice(&mine[mine.len().saturating_sub(BACKLOG)..]).cloned();
            // A sweep's submit that is killed leaves hidden drafts, which are no waiting jobs.
            let mut tickets = self.lab.names_in(&format!("pool/users/user{}/tickets", uid % 10));
            tickets.retain(|name| !name.starts_with('.'));
            let is_busy = tickets.len() > BACKLOG;
            let (updated, update) = (recent.clone(), ["--time 1h", "--gpus 3"].get(rng.usize(..10)).copied());
            let is_gathering = |id: &&String| {
                let has = |name| self.lab.path(&format!("pool/jobs/{id}/{name}")).exists();
                has("rounds.d") && !has("claim.json")
            };
            let gathering = mine.iter().rev().take(4 * BACKLOG).find(is_gathering).filter(|_| rng.bool());
            let arguments = match (rng.u8(..21), recent) {
                _ if update.is_none() && gathering.is_some() => {
                    format!("cancel {}", gathering.map_or("", String::as_str))
                }
                (_, Some(id)) if update.is_some() => format!("update {id} {}", update.unwrap_or_default()),
                (20, Some(_)) => format!("requeue {}", mine[mine.len() - 1]),
                (0..2, Some(id)) if !is_busy => format!("cancel {id}"),
                (2..4, Some(id)) if !is_busy => format!("retry {id}"),
                (4, _) => "clean-locks".into(),
                (8, _) if rng.u8(..4) == 0 => "prune --older-than 2s".into(),
                (5..8, _) if !is_busy => {
                    let kind = ["", "--gpus 2", "--share 10", "--share 10"][rng.usize(..4)];
                    format!(
                        "book --json {kind} --host a --at 'in {}ms' --for {}ms",
                        rng.u16(..1000),
                        rng.u16(500..3000)
                    )
                }
                (_, recent) if !is_busy => submission(&mut rng, recent, pace),
                _ => "ls --status running".into(),
            };
            let began = std::time::Instant::now();
            let ran = self.lab.command_as(uid, &arguments).run();
            assert_ne!(ran.code, Some(101), "{ran:?}");
            if arguments.starts_with("book") && ran.code == Some(0) {
                self.bookings.lock().unwrap().push((ran.json(), gpudibs_pool::Timestamp::now().to_string()));
            }
            if let Some((id, options)) = updated.zip(update).filter(|_| ran.code == Some(0)) {
                self.updates.lock().unwrap().push((id, options, gpudibs_pool::Timestamp::now().to_string()));
            }
            if arguments.starts_with("submit") && !ran.stdout.is_empty() {
                mine.extend(ran.stdout.lines().map(Into::into));
                self.accepted.lock().unwrap().extend(ran.stdout.lines().map(Into::into));
                last_news = std::time::Instant::now();
            }
            assert!(
                last_news.elapsed().as_secs() < 120,
                "the queue stands still after `{arguments}`, which took {:?}: {ran:?}\n{:?}\n{tickets:?}",
                began.elapsed(),
                self.lab.command_as(uid, "ls --status queued,starting,running").run()
            );
            sleep(Duration::from_millis(if is_busy { 800 } else { 0 }));
        }
    }

    fn strike(&self, rng: &mut Rng) {
        let kill_one = |is_target: &dyn Fn(&str) -> bool, rng: &mut Rng| {
            let targets: Vec<_> =
                self.lab.processes().into_iter().filter(|(_, line)| is_target(line)).collect();
            let (pid, line) = rng.choice(targets)?;
            let stat = gpudibs_locks::processes::stat(pid)?;
            kill(Pid::from_raw(pid), Signal::SIGKILL).ok().map(|()| (stat, line))
        };
        let is_script = |line: &str| line.ends_with("/launch.sh ") || line.starts_with("job-leader");
        let arm = |kind, fate| {
            self.dice.lock().unwrap().armed.get_or_insert((kind, fate));
            None
        };
        let kind = match rng.u8(..12) {
            0..3 => arm("death at a step", Fate::Die),
            3 => arm("a lying link", Fate::Lie(Errno::EIO)),
            4 => arm("an error at a step", Fate::Fail(Errno::EIO)),
            5 => arm("quota", Fate::Fail(Errno::EDQUOT)),
            6..8 => kill_one(&|line| role_of(line).is_some(), rng).and_then(|(_, line)| role_of(&line)),
            8 => kill_one(&is_script, rng).map(|_| "script"),
            9 => kill_one(&|line| line.contains("[mux]") || line.starts_with("ssh -F"), rng)
                .map(|_| "connection"),
            // The script's session is its supervisor's.
            _ => kill_one(&is_script, rng).map(|(script, _)| {
                let _ = [script.session, -script.pgrp].map(|pid| kill(Pid::from_raw(pid), Signal::SIGKILL));
                "a job with its supervisor"
            }),
        };
        kind.into_iter().for_each(|kind| self.dice.lock().unwrap().count(kind));
    }
}

fn submission(rng: &mut Rng, recent: Option<String>, pace: Pace) -> String {
    let mut options = match (rng.u8(..12), recent) {
        (0..3, _) => "--now".into(),
        (3, _) => format!("--host {}", HOSTS[rng.usize(..HOSTS.len())]),
        (4, Some(id)) => format!("--after-{} {id}", ["ok", "any"][rng.usize(..2)]),
        (5, _) => format!("--sweep n=1..{} --max-running 2", rng.u8(2..6)),
        (6..9, _) => format!("--sweep n=1..{}", rng.u8(2..20)),
        _ => String::new(),
    };
    for option in [" --gpus 2", " --retries 1", " --setup :", " --preemptible"] {
        options += if rng.u8(..6) == 0 { option } else { "" };
    }
    options += match rng.u8(..16) {
        0..2 => " --time 150ms",
        2..4 => " --time 250ms --signal USR1@150ms --resumes 1",
        4 => " --cpus 1 --mem 100M",
        _ => "",
    };
    // A job across hosts that has waited takes a second or two to gather, so no large sweep is of those.
    let is_large_sweep = options.contains("--sweep") && !options.contains("--max-running");
    if rng.u8(..pace.jobs_per_wide_job) == 0
        && !(is_large_sweep || options.contains("--host") || options.contains("--cpus"))
    {
        options += [" --nodes 2", " --nodes 2", " --nodes 3"][rng.usize(..3)];
    } else if rng.u8(..4) == 0 {
        options += &format!(" --share {0} --env SHARE={0}", [5, 10, 15][rng.usize(..3)]);
    }
    let code = if rng.u8(..8) == 0 { 3 } else { 0 };
    let results =
        if rng.u8(..5) == 0 { "keep kept-$GPUDIBS_JOB_ID; keep $GPUDIBS_OUTPUT/model; " } else { "" };
    options += if results.is_empty() { "" } else { " --artifact kept-{gpudibs.id}" };
    format!(
        "submit {options} -- ../witness '{results}work 0.{:03}; [ -z \"$NODE_RANK\" ] || work $((NODE_RANK * {}))e-3; exit {code}'",
        rng.u16(..pace.longest_job_ms),
        pace.ms_more_per_rank
    )
}
