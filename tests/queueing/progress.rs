//! Whatever is submitted, retried, held and released, an idle pool starts a job that may run.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::harness::*;

const SEEDS: std::ops::Range<u64> = 0..12;
const STEPS: usize = 16;
/// Counts the jobs of its batch that run beside it.
const COUNT: &str = "mkdir $LAB/on/$GPUDIBS_BATCH-$$; ls $LAB/on | grep -c ^$GPUDIBS_BATCH- >>$LAB/on.$GPUDIBS_BATCH; sleep 0.02; rmdir $LAB/on/$GPUDIBS_BATCH-$$";

#[test]
fn every_job_ends_unless_it_is_on_hold_or_waits_for_one_that_is() {
    for seed in SEEDS {
        let (lab, mut dice) = (Lab::new(&[("a", &[24; 2]), ("b", &[24])]), fastrand::Rng::with_seed(seed));
        lab.make_folder("on", 0o755);
        // Each job, with the one that it depends on.
        let mut jobs: Vec<(String, Option<String>)> = Vec::new();
        for _ in 0..STEPS {
            let some_job = dice.choice(&jobs).map(|(id, _)| id.clone());
            match (dice.usize(..8), some_job) {
                // These are refused for a job in the wrong state, which is part of the game.
                (0, Some(id)) => drop(lab.run(&format!("hold {id}"))),
                (1, Some(id)) => drop(lab.run(&format!("release {id}"))),
                (2, Some(_)) => drop(lab.run("retry --status failed,skipped")),
                (_, some_job) => {
                    let after = some_job.filter(|_| dice.bool());
                    let options = [
                        dice.choice(["--batch one --max-running 1", "--batch two --max-running 2"])
                            .unwrap()
                            .into(),
                        dice.choice(["", "", "--hold", "--gpus 2", "--retries 1", "--priority 1"])
                            .unwrap()
                            .into(),
                        after
                            .as_ref()
                            .map(|id| format!("--after-{} {id}", if dice.bool() { "ok" } else { "any" }))
                            .unwrap_or_default(),
                    ];
                    jobs.push((
                        lab.submit(&options.join(" "), &format!("{COUNT}; exit {}", dice.u8(..2))),
                        after,
                    ));
                }
            }
        }
        // A card may rest in this game, which is not what it is about.
        eventually(&format!("with the seed {seed}, all that may run has ended"), || {
            lab.run("end-rest").ok();
            may_run(&jobs, &lab.json("ls --all")).is_empty()
        });
        for (batch, most) in [("one", "1"), ("two", "2")] {
            assert!(lab.read(&format!("on.{batch}")).lines().all(|count| count <= most), "seed {seed}");
        }
    }
}

/// The unfinished jobs that are not on hold, and wait for no other unfinished job.
fn may_run<'a>(jobs: &'a [(String, Option<String>)], listing: &Value) -> Vec<&'a String> {
    let ids = |field: &str, value: bool| -> BTreeSet<&str> {
        let listed = listing["jobs"].as_array().unwrap().iter();
        listed.filter(|job| job[field] == value).map(|job| job["job_id"].as_str().unwrap()).collect()
    };
    let (unfinished, held) = (ids("finished", false), ids("held", true));
    let is_free = |(id, after): &&(String, Option<String>)| {
        unfinished.contains(&**id)
            && !held.contains(&**id)
            && after.as_deref().is_none_or(|other| !unfinished.contains(other))
    };
    jobs.iter().filter(is_free).map(|(id, _)| id).collect()
}
