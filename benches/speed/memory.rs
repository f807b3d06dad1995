//! What stays in memory while jobs run and wait.

use crate::harness::{Lab, eventually};
use crate::measure::Table;
use crate::peers;

pub fn private() -> Vec<Table> {
    println!("| process | its own data | with code that no other process has mapped |\n|---|---|---|");
    let lab = Lab::new(&[("a", &[48; 2])]);
    for name in ["a host's only supervisor", "each further supervisor"] {
        let id = lab.submit("", "exec sleep 3600");
        lab.await_quiet();
        row(name, &[lab.supervisor(&id)]);
    }
    let await_runner = || {
        lab.submit("", "true");
        let inbox = lab.mine("inbox");
        eventually("the runner has caught up", || {
            lab.names_in(&format!("{inbox}/{}", lab.names_in(&inbox)[0])).is_empty()
        });
        std::thread::sleep(std::time::Duration::from_secs(3));
    };
    await_runner();
    row("a runner", &lab.runners());
    lab.add_backlog(10_000);
    await_runner();
    row("a runner with 10,000 jobs waiting", &lab.runners());
    lab.drop_queue();
    for peer in peers::all(1).iter().filter(|peer| peer.name() != "Slurm, tuned") {
        peer.submit("exec sleep 3600", 2);
        row(&format!("{}, with one job running and one waiting", peer.name()), &peer.daemons());
    }
    println!();
    Vec::new()
}

fn row(name: &str, pids: &[i32]) {
    let sum = |field: &str| {
        let rollups: String = pids
            .iter()
            .map(|pid| std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap())
            .collect();
        let sizes = rollups.lines().filter(|line| line.starts_with(field));
        sizes.map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()).sum::<f64>()
            / 1024.0
    };
    println!("| {name} | {:.1} MB | {:.1} MB |", sum("Pss_Anon"), sum("Private_"));
}
