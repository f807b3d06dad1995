//! Submitting a large sweep, beside one a tenth of its size.

use crate::harness::Lab;
use crate::measure::{Table, now_ms, time_and_peak};

pub fn submitting() -> Vec<Table> {
    println!(
        "| jobs | submit takes | ratio | peak memory | the first job starts after |\n|---|---|---|---|---|"
    );
    let mut smallest = None;
    for jobs in [1_000, 10_000] {
        let lab = Lab::new(&[("a", &[48; 4])]);
        lab.run("gpus").ok();
        let began = now_ms();
        let mut submit = lab.command(&format!(
            "submit --sweep n=1..{jobs} --cmd 'echo $EPOCHREALTIME >>$LAB/ran; exec sleep 3600 # {{n}}'"
        ));
        let (took, peak_mb) = time_and_peak(submit.stdout(std::fs::File::create(lab.path("ids")).unwrap()));
        assert_eq!(lab.read("ids").lines().count(), jobs);
        let first = lab.read("ran").lines().next().unwrap().parse::<f64>().unwrap() * 1000.0 - began;
        let ratio = took / *smallest.get_or_insert(took);
        println!("| {jobs} | {:.1} s | {ratio:.1} | {peak_mb:.0} MB | {first:.0} ms |", took / 1000.0,);
        lab.drop_queue();
    }
    Vec::new()
}
