//! Runs the suites in `python/tests` against real back ends. `scripts/test-python` makes the venvs that this needs.
#![allow(clippy::unwrap_used)]

#[allow(dead_code, unused_imports)]
#[path = "../harness/mod.rs"]
mod harness;

use harness::{Lab, Run};

/// Copies the suites out of the checkout, and runs one in a venv that is not activated.
fn pytest(lab: &Lab, venv: &str, suite: &str) {
    let checkout = env!("CARGO_MANIFEST_DIR");
    lab.shell(&format!("cp -r {checkout}/python/tests/* {checkout}/docs/python.md .")).ok();
    let mut python =
        lab.program(format!("{}/{venv}/bin/python", std::env::var("GPUDIBS_TEST_VENVS").unwrap()));
    python.args([
        "-m",
        "pytest",
        "--quiet",
        "--tb=short",
        "--durations=3",
        "--basetemp=tmp",
        &format!("test_{suite}.py"),
    ]);
    let ran = python.run();
    assert_eq!(ran.code, Some(0), "\n{}\n{}", ran.stdout, ran.stderr);
    println!("{suite}, {venv}: {}", ran.stdout.lines().last().unwrap());
}

fn over_ssh(venv: &str, suite: &str) {
    let mut lab = Lab::with_two_nodes().over_ssh("");
    lab.set("jobs.kill_grace = '30s'");
    pytest(&lab, venv, suite);
}

fn on_slurm(venv: &str, suite: &str) {
    let mut lab = Lab::on_slurm("");
    lab.set("jobs.kill_grace = '30s'\nslurm.preemptible_qos = 'normal'");
    pytest(&lab, venv, suite);
}

macro_rules! on_both_pythons {
    ($($suite:ident)*) => {$(
        mod $suite {
            #[test]
            fn oldest_over_ssh() { super::over_ssh("oldest", stringify!($suite)); }
            #[test]
            fn newest_over_ssh() { super::over_ssh("newest", stringify!($suite)); }
            #[test]
            fn oldest_on_slurm() { super::on_slurm("oldest", stringify!($suite)); }
            #[test]
            fn newest_on_slurm() { super::on_slurm("newest", stringify!($suite)); }
        }
    )*};
}

on_both_pythons!(jobs executor submitit hydra hydra_suites);

/// Snakemake does not run on the oldest Python, and PyTorch is installed for one only.
macro_rules! on_one_python {
    ($($suite:ident in $venv:literal)*) => {$(
        mod $suite {
            #[test]
            fn over_ssh() { super::over_ssh($venv, stringify!($suite)); }
            #[test]
            fn on_slurm() { super::on_slurm($venv, stringify!($suite)); }
        }
    )*};
}

on_one_python!(snakemake in "newest" torch in "torch");

#[test]
fn the_manual_holds_and_a_notebook_works() {
    over_ssh("newest", "manual");
}

#[test]
fn the_package_needs_none_of_the_tools_that_it_plugs_into() {
    over_ssh("bare", "bare");
}

#[test]
fn without_the_disk() {
    pytest(
        &Lab::with_two_nodes().over_ssh("").with_unshared(&["n1", "n2"], ""),
        "oldest",
        "without_the_disk",
    );
}
