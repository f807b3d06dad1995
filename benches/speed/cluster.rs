//! What a sweep of 1,000 asks of Slurm.

use crate::harness::{Lab, Run};
use crate::measure::{Table, time};
use crate::peers;

pub fn calls() -> Vec<Table> {
    let Some(mut slurm) = peers::slurm() else { return Vec::new() };
    let lab: &mut Lab = &mut slurm.lab;
    lab.set("backend = 'slurm'");
    ["sbatch", "squeue"].into_iter().for_each(|program| lab.wrap(program, "real \"$@\""));
    let took = time(&mut lab.command("submit --batch b --sweep n=1..1000 -- sleep 3600 {n}"));
    lab.command("wait --batch b --timeout 60s").run().exits(124);
    let calls_of = |program: &str| lab.read(&format!("calls/{program}")).lines().count();
    println!("| a sweep of 1,000 on Slurm | |\n|---|---|\n| `submit` takes | {:.1} s |", took / 1000.0);
    println!("| calls of `sbatch`, with one that only checks | {} |", calls_of("sbatch"));
    println!("| calls of `squeue` in a `wait` of six intervals | {} |\n", calls_of("squeue"));
    Vec::new()
}
