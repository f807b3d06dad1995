//! From one job's end to the next one's start on the same card, and what a runner costs.

use gpudibs_jobs::{Attempt, AttemptId, JobId, Spec, Ticket, Tickets};
use gpudibs_pool::{Pool, Timestamp};

use crate::harness::{Lab, Run, eventually};
use crate::measure::{Samples, private_mb};

const JOBS: usize = 41;
const ROUNDS: usize = 3;
const STAMP: &str = "echo $EPOCHREALTIME >>$LAB/ran";

pub fn gaps() {
    let labs = [0, 10_000].map(|backlog| (backlog, lab_with_backlog(backlog)));
    let [mut shell, mut samples @ ..] = [(); 3].map(|()| Samples::default());
    let mut memory = [0.0; 2];
    for _ in 0..ROUNDS {
        let lab = &labs[0].1;
        lab.write("ran", "");
        lab.program("bash")
            .args(["-c", &format!("for _ in $(seq {JOBS}); do bash -c '{STAMP}'; done")])
            .run()
            .ok();
        shell.0.extend(gaps_in(lab));
        for (at, (_, lab)) in labs.iter().enumerate() {
            memory[at] = hand_off(lab);
            samples[at].0.extend(gaps_in(lab));
        }
    }
    println!(
        "\n| further jobs waiting | end to next start | shell loop | ratio | idle runner's private memory |\n|---|---|---|---|---|"
    );
    for (((backlog, lab), samples), memory) in labs.iter().zip(samples).zip(memory) {
        println!(
            "| {backlog} | {samples} | {shell} | {:.1} | {memory:.1} MB |",
            samples.median() / shell.median()
        );
        lab.drop_queue();
    }
}

/// A lab whose one card is taken, with that many jobs of low priority waiting. They are copies of one
/// submitted job, since 10,000 submits would take minutes.
fn lab_with_backlog(jobs: usize) -> Lab {
    let lab = Lab::with_one_gpu();
    lab.submit("--name plug --priority 1", "sleep 3600");
    let pool = Pool::open(&lab.path("pool")).unwrap();
    let model =
        Attempt::open_mine(&pool, &AttemptId::parse(&lab.submit("--hold --priority -1", "true")).unwrap())
            .unwrap();
    let (spec, environment) = (model.spec().unwrap(), model.environment().unwrap());
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                for _ in 0..jobs / 16 {
                    let spec = Spec { job_id: JobId::new("backlog", Timestamp::now()), ..spec.clone() };
                    Attempt::publish(&pool, &spec, &environment).unwrap();
                    Tickets::mine(&pool).unwrap().issue(&spec.id(), &Ticket::of(&spec)).unwrap();
                }
            });
        }
    });
    lab
}

/// Lets the stamping jobs run between two that block the card. Returns the runner's memory before.
fn hand_off(lab: &Lab) -> f64 {
    lab.write("ran", "");
    let plug = lab.json("locks")["locks"][0]["job_id"].as_str().unwrap().to_owned();
    (0..JOBS).for_each(|_| drop(lab.submit("--priority 1", STAMP)));
    let next_plug = lab.submit("--name plug --priority 1", "sleep 3600");
    eventually("the pool is quiet", || {
        lab.processes().iter().all(|(_, line)| !line.contains(" tend ") && !line.ends_with("serve "))
    });
    let memory = private_mb(lab.runners()[0]);
    lab.write(&format!("pool/jobs/{plug}/cancel"), "");
    lab.await_status(&next_plug, "running");
    memory
}

/// A job's one instruction is both its first and its last.
fn gaps_in(lab: &Lab) -> Vec<f64> {
    let stamps: Vec<f64> =
        lab.read("ran").lines().map(|line| line.parse::<f64>().unwrap() * 1000.0).collect();
    stamps.windows(2).map(|pair| pair[1] - pair[0]).collect()
}
