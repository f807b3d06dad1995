//! `gpudibs results`

use serde_json::{Value, json};

use crate::harness::*;

fn column(lab: &Lab, options: &str, pointer: &str) -> Value {
    lab.json(&format!("results {options}"))["jobs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|job| json!(job.pointer(pointer)))
        .collect()
}

#[test]
fn each_job_has_a_row_that_can_be_sorted_and_averaged() {
    let lab = Lab::new(&[("a", &[24; 2])]);
    lab.write(
        "work/train.sh",
        r#"case $1-$2 in 0.2-3) exit 1;; 0.2-2) loss=NaN;; *) loss=$2;; esac
        echo "{\"val\": {\"loss\": $loss}, \"note\": \"=$1\"}" >$GPUDIBS_OUTPUT/metrics.json"#,
    );
    lab.run("submit --sweep lr=0.1,0.2 --sweep seed=1..3 -- sh train.sh {lr} {seed}").ok();
    lab.run("wait train").exits(1);
    let first = lab.json("results train")["jobs"][0].take();
    assert_eq!(
        first,
        json!({"job_id": first["job_id"], "status": "completed", "params": {"lr": "0.1", "seed": "1"}, "metrics": {"note": "=0.1", "val.loss": 1}})
    );
    assert_eq!(column(&lab, "last --sort -val.loss", "/metrics/val.loss"), json!([3, 2, 1, 1, "NaN", null]));
    lab.run("results --batch train").ok().prints("0.2  3     failed     -     -");
    lab.run("results --csv")
        .ok()
        .prints("job_id,lr,seed,status,note,val.loss\n")
        .prints(",0.1,2,completed,'=0.1,2\n");
    let groups = lab.json("results train --mean-over seed")["groups"].take();
    assert_eq!(groups[0]["metrics"], json!({"val.loss": {"mean": 2.0, "std": 1.0, "count": 3}}));
    assert_eq!(groups[1]["metrics"]["val.loss"], json!({"mean": "NaN", "std": "NaN", "count": 2}));
    lab.run("results train --mean-over seed").ok().prints("0.1  3 of 3     2 ± 1 (n=3)");
    lab.run("results train --mean-over sede").exits(2).says("the nearest is seed");
    lab.run("results train --sort los").exits(2).says("no job has the parameter or metric `los`");
}

#[test]
fn the_last_record_of_json_lines_or_csv_is_read_and_a_broken_file_is_named() {
    let lab = Lab::with_one_gpu();
    lab.write("work/log.jsonl", "{\"loss\": 2}\n{\"loss\": 1, \"top\": [0.5, -Infinity]}\n{\"loss\": 0.");
    lab.write("work/log.csv", "\u{feff}step;loss;skipped\r\n1;2;x\r\n2;1e-3;\r\n\r\n");
    lab.write("work/broken.json", "{\n\"loss\": oops}");
    lab.run("run --artifact 'runs/**' --cmd 'mkdir -p runs/v0; cp log.* broken.json runs/v0'").ok();
    assert_eq!(
        column(&lab, "--from log.jsonl", "/metrics"),
        json!([{"loss": 1, "top.0": 0.5, "top.1": "-Infinity"}])
    );
    assert_eq!(column(&lab, "--from v0/log.csv", "/metrics"), json!([{"step": 2, "loss": 0.001}]));
    lab.run("results --from broken.json")
        .ok()
        .says("broken.json: it is not JSON, from line 2")
        .prints("completed");
    lab.run("results --from 'log.*'").ok().says("name one with --from");
    lab.run("results").ok().says("no job has metrics");
}
