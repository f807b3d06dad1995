//! `Executor.map`, beside the same sweep from the command line and beside submitit's executors.

use std::path::Path;

use crate::harness::{GPUDIBS, Lab, Run, SYSTEM_PATH};
use crate::measure::{Case, Samples, Table};
use crate::ours::{self, DISK};
use crate::peers;

const ITEMS: usize = 1000;

/// Needs the venv that `scripts/bench` makes.
pub fn mapping() -> Vec<Table> {
    let Some(folder) = peers::folder() else { return Vec::new() };
    let run = |lab: &Lab, way: &str, count: usize| -> Vec<f64> {
        let mut python = lab.program(folder.join("mapping/bin/python"));
        python.args([
            concat!(env!("CARGO_MANIFEST_DIR"), "/benches/speed/mapping.py"),
            way,
            &count.to_string(),
        ]);
        let programs = Path::new(GPUDIBS).parent().unwrap().display();
        python.env("PATH", format!("{programs}:{}:{SYSTEM_PATH}", lab.path("bin").display()));
        python.run().ok().stdout.lines().map(|line| line.parse().unwrap()).collect()
    };
    let (lab, slurm) = (ours::with_driver(DISK, 4, ""), peers::Slurm::start(4, true));
    let (run, lab) = (&run, &lab);
    let whole =
        |name: &str, way: &'static str| -> Case { (name.into(), Box::new(move |_| run(lab, way, ITEMS))) };
    let tenth = |name: &str, lab, way: &'static str| -> Case {
        let once =
            move |round| if round == 0 { vec![run(lab, way, ITEMS / 10)[0] * 10.0] } else { Vec::new() };
        (format!("{name}, from 100 items"), Box::new(once))
    };
    let cases = vec![
        whole("a sweep of `python -c pass`", "sweep"),
        whole("`Executor.map` of a function from a module", "importable"),
        whole("`Executor.map` of a lambda", "lambda"),
        tenth("submitit on gpudibs", lab, "submitit-gpudibs"),
        tenth("submitit's local executor", lab, "submitit-local"),
        tenth("submitit on Slurm, tuned", &slurm.lab, "submitit-slurm"),
    ];
    let maps = Table::interleave("1,000 items on 4 GPUs", 3, cases);
    let delays = Samples(run(lab, "delays", 50));
    let slowest = Samples(vec![delays.0.iter().copied().fold(0.0, f64::max)]);
    let rows = vec![("of 50 jobs".into(), delays), ("the slowest".into(), slowest)];
    vec![maps, Table { title: "from a job's end until its caller has the result", rows, is_charted: false }]
}
