//! A waiting job's latest likely start.

use gpudibs_pool::Timestamp;
use serde_json::Value;

use crate::harness::*;

/// From now, to the nearest hour.
fn hours_until_start(object: &Value) -> Option<u64> {
    let start: Option<Timestamp> = serde_json::from_value(object["latest_start_at"].clone()).unwrap();
    start.map(|start| (start.since(Timestamp::now()).as_secs() + 1800) / 3600)
}

fn queue(lab: &Lab, options: &str) -> Option<u64> {
    let forecast = hours_until_start(&lab.json(&format!("submit --dry-run {options} -- true")));
    let shown = hours_until_start(&lab.show(&lab.submit(options, "true")));
    assert_eq!(forecast, shown, "{options}");
    shown
}

#[test]
fn it_follows_the_limits_of_the_jobs_ahead_and_their_updates() {
    let lab = Lab::new(&[("a", &[24]), ("b", &[24])]);
    let first = lab.hold("--time 1h");
    lab.hold("--time 4h");
    let starts = [
        "--name next --time 2h",
        "--time 5h",
        "--after-ok next --time 1h",
        "--hold",
        "--at 'in 9h' --time 1h",
    ];
    assert_eq!(starts.map(|options| queue(&lab, options)), [Some(1), Some(3), Some(4), None, Some(9)]);
    lab.run("ls").ok().prints("likely within ");
    lab.run("show next").ok().prints("likely to start by ");
    lab.run("submit --dry-run -- true").ok().prints("likely to start by ");
    lab.run(&format!("update {first} --time 3h")).ok();
    assert_eq!(hours_until_start(&lab.show("next")), Some(3));
}

#[test]
fn there_is_none_behind_a_job_without_a_limit_or_someone_outside() {
    let lab = Lab::new(&[("a", &[24, 24])]);
    lab.occupy("a", 1);
    lab.hold("--time 1h");
    assert_eq!(["", "--time 1h"].map(|options| queue(&lab, options)), [Some(1), None]);
}

#[test]
fn the_limits_of_a_user_and_of_a_batch_count() {
    let mut lab = Lab::new(&[("a", &[24; 4])]);
    lab.hold("--batch b --max-running 1 --time 2h");
    assert_eq!(hours_until_start(&lab.show(&lab.submit("--batch b --time 3h", "true"))), Some(2));
    lab.run("cancel --status queued").ok();
    lab.set("limits.gpus_per_user = 1");
    assert_eq!(
        ["--time 3h", "--time 1h"].map(|options| hours_until_start(&lab.show(&lab.submit(options, "true")))),
        [Some(2), Some(5)]
    );
}

#[test]
fn on_slurm_it_is_slurms_own() {
    let lab = Lab::on_slurm("");
    let id = lab.submit("--at 'in 5h' --time 1h", "true");
    eventually("Slurm has told", || hours_until_start(&lab.show(&id)) == Some(5));
    assert_eq!(hours_until_start(&lab.json("submit --dry-run --at 'in 3h' -- true")), Some(3));
}
