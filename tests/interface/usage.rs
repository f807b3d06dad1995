//! `usage`, over a history with known figures.

use std::time::Duration;

use gpudibs_pool::Timestamp;
use serde_json::{Value, json};

use crate::harness::*;

const NASTY: &str = "</title></svg><script>document.title='owned'</script>&amp;";

/// Runs a job, and then moves it into the past. Times are in hours before now.
fn past(
    lab: &Lab,
    options: &str,
    text: &str,
    [submitted, started, ended]: [f64; 3],
    idle: Option<f64>,
) -> String {
    let id = lab.submit(options, text);
    let gpus = lab.wait(&id)["gpu_indices"].as_array().unwrap().len() as f64;
    let now = Timestamp::now();
    let ago = |hours: f64| json!(now - Duration::from_secs_f64(hours * 3600.0));
    edit(lab, &id, "job.json", "created_at", ago(submitted));
    edit(lab, &id, "claim.json", "started_at", ago(started));
    edit(lab, &id, "end.json", "finished_at", ago(ended));
    if let Some(idle) = idle {
        let seconds = (started - ended) * 3600.0 * gpus;
        let load = json!({"peak": 100, "mean": 50, "gpu_seconds": seconds});
        let usage = json!({"version": 1, "utilization": load, "idle_gpu_seconds": seconds * idle});
        lab.write(&format!("pool/jobs/{id}/usage.json"), usage.to_string());
    }
    id
}

fn edit(lab: &Lab, id: &str, file: &str, field: &str, value: Value) {
    let mut record: Value = serde_json::from_str(&lab.file(id, file)).unwrap();
    record[field] = value;
    lab.write(&format!("pool/jobs/{id}/{file}"), record.to_string());
}

fn lab_with_history() -> Lab {
    let lab = Lab::new(&[("a", &[24, 24]), ("b", &[24, 24])]);
    past(&lab, "--host a --gpus 2", "true", [31.0, 30.0, 20.0], Some(0.25));
    past(&lab, &format!("--host b --name \"{NASTY}\""), "false", [13.0, 10.0, 6.0], None);
    // Half of this one lies before the week, and all of the next.
    past(&lab, "--host b", "true", [200.0, 174.0, 162.0], Some(1.0));
    past(&lab, "--host b", "true", [300.0, 299.0, 290.0], Some(0.0));
    lab
}

#[test]
fn it_sums_gpu_hours_idle_time_and_waits_within_the_period() {
    let lab = lab_with_history();
    let me = gpudibs_pool::account::my_name();
    let table = lab.run("usage").ok().stdout;
    let without_me =
        |line: &str| line.strip_prefix(&me).map_or(line.into(), |rest| format!("me {}", rest.trim_start()));
    let rows =
        table.lines().skip(1).map(without_me).map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "));
    insta::assert_snapshot!("table", rows.collect::<Vec<_>>().join("\n"));

    let report = lab.json("usage --since 48h");
    let expected = json!({"jobs": 2, "gpu_hours": 24.0, "idle_gpu_hours": 5.0, "unknown_gpu_hours": 4.0,
        "median_wait_seconds": 7200.0, "longest_wait_seconds": 10800.0, "preemptible_gpu_hours": 0.0});
    assert_eq!((&report["total"], &report["users"][0]["user"]), (&expected, &json!(me)));
    assert_eq!((&report["hosts"][0]["host"], &report["states"][1]["state"]), (&json!("a"), &json!("failed")));
    lab.run("usage --since 7").exits(2).says("unclear");
    lab.run("usage --html /no/such/page.html").exits(2).says("cannot write /no/such/page.html");
}

#[test]
fn running_and_waiting_jobs_count_until_now() {
    let lab = Lab::with_one_gpu();
    let id = lab.hold("");
    lab.submit("", "true");
    edit(&lab, &id, "claim.json", "started_at", json!(Timestamp::now() - Duration::from_secs(7200)));
    let states = lab.json("usage --since 1h")["states"].take();
    assert_eq!((&states[0]["state"], &states[0]["gpu_hours"]), (&json!("queued"), &json!(0.0)));
    assert_eq!((&states[1]["state"], &states[1]["unknown_gpu_hours"]), (&json!("running"), &json!(1.0)));
}

#[test]
fn a_name_stays_text_in_a_spreadsheet() {
    let lab = Lab::with_one_gpu();
    let id = past(&lab, "--share 12", "true", [4.0, 3.0, 1.0], Some(0.5));
    edit(&lab, &id, "claim.json", "host", json!("=cmd|' /C calc'!A0,\"\n"));
    let csv = lab.run("usage --csv").ok().prints("by,name,jobs,gpu_hours,idle_gpu_hours,").stdout;
    assert_eq!(csv.lines().nth(2), Some(r#"host,"'=cmd|' /C calc'!A0,"" ",1,1.0,0.5,0.0,3600.0,3600.0,0.0"#));
}

#[test]
fn in_chromium_the_page_has_a_row_for_every_card_and_names_stay_text() {
    let lab = lab_with_history();
    lab.run("usage --html week.html").ok();
    let mut chromium = lab.program("chromium");
    chromium.args(
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking".split(' '),
    );
    chromium.args(["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]);
    chromium.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    chromium
        .arg(format!("--user-data-dir={}", lab.path("browser").display()))
        .args(["--dump-dom", "week.html"]);
    let page = chromium.run().ok().prints("<title>GPU usage</title>").stdout;
    assert_has(&page, "&lt;/title&gt;&lt;/svg&gt;&lt;script&gt;document.title=");
    assert!(["<script", "src=", "href=", "url("].iter().all(|word| !page.contains(word)));
    let rows: Vec<&str> = page.split("<g ").skip(1).collect();
    assert_eq!(rows.iter().map(|row| row.matches("<title>").count()).collect::<Vec<_>>(), [1, 1, 2, 0]);
    // The only samples are of the last minutes, and ten hours are 6 % of the week.
    assert_has(rows[3], r#"<rect class="unknown" x="0" y="15" width="999""#);
    assert_has(rows[0], r#"<rect x="821.4" width="59.0""#);
}
