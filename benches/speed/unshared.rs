//! Submitting to a host without the shared disk, which has the code already. Needs root.

use crate::harness::{Lab, eventually};
use crate::measure::{Table, case, time};

pub fn unchanged_code() -> Vec<Table> {
    let lab = Lab::new(&[("far", &[48; 4])]).over_ssh("").with_unshared(&["far"], "");
    for number in 0..1000 {
        lab.write(&format!("work/module{}/file{number}.py", number / 20), format!("{number:8000}"));
    }
    let table = |title, is_warm: bool, rounds| {
        let (lab, ssh) = (&lab, format!("ssh {}", lab.ssh_options(is_warm).join(" ")));
        let by_hand = move || {
            let copy = format!("far:{}/", lab.path("far/copy").display());
            time(lab.program("rsync").args(["-a", "-e", &ssh, "./", &copy]))
                + time(lab.ssh(is_warm).args(["far", "true"]))
        };
        let ours = move || {
            if !is_warm {
                lab.close_connections();
            }
            let took = time(&mut lab.command("submit -- true"));
            lab.run("wait last").ok();
            eventually("the runner has left", || {
                lab.processes().iter().all(|(_, line)| !line.contains(" runner "))
            });
            took
        };
        let cases = vec![
            case("`rsync -a` with nothing to send, then `ssh host true`", by_hand),
            case("`submit`", ours),
        ];
        cases.iter().for_each(|(_, measure)| drop(measure(0)));
        Table::interleave(title, rounds, cases)
    };
    vec![
        table("no shared disk, 1,000 files, warm", true, 31),
        table("the same, with no connection", false, 9),
    ]
}
