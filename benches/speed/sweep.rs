//! Submitting a large sweep, beside a program that only writes the same files and syncs once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::harness::Lab;
use crate::measure::{Samples, Table, now_ms, time_and_peak};

const ROUNDS: usize = 3;

pub fn submitting() -> Vec<Table> {
    println!("| jobs | only writing | submit | ratio | peak memory | the first job starts after |");
    println!("|---|---|---|---|---|---|");
    // Nothing is deleted before the end, since a disk can be slow to find free inodes afterwards.
    let mut labs = Vec::new();
    for jobs in [1_000, 10_000] {
        let [mut floor, mut took, mut first] = [(); 3].map(|()| Samples::default());
        let mut most_mb = 0.0_f64;
        for _ in 0..ROUNDS {
            let lab = Lab::new(&[("a", &[48; 4])]);
            lab.run("gpus").ok();
            let began = now_ms();
            let mut submit = lab.command(&format!(
                "submit --sweep n=1..{jobs} --cmd 'echo $EPOCHREALTIME >>$LAB/ran; exec sleep 3600 # {{n}}'"
            ));
            let (ms, peak_mb) = time_and_peak(submit.stdout(File::create(lab.path("ids")).unwrap()));
            assert_eq!(lab.read("ids").lines().count(), jobs);
            first.0.push(lab.read("ran").lines().next().unwrap().parse::<f64>().unwrap() * 1000.0 - began);
            took.0.push(ms);
            most_mb = most_mb.max(peak_mb);
            lab.await_quiet();
            floor.0.push(write_again(&lab.path("pool"), &lab.path("copy")));
            labs.push(lab);
        }
        let ratio = took.median() / floor.median();
        println!("| {jobs} | {floor} | {took} | {ratio:.2} | {most_mb:.0} MB | {first} |");
    }
    labs.iter().for_each(Lab::drop_queue);
    Vec::new()
}

/// The time to write the folders and files of `from`, once they are in memory.
fn write_again(from: &Path, to: &Path) -> f64 {
    let read = |entry: walkdir::DirEntry| -> (PathBuf, Option<Vec<u8>>) {
        let bytes = (!entry.file_type().is_dir()).then(|| fs::read(entry.path()).unwrap_or_default());
        (to.join(entry.path().strip_prefix(from).unwrap()), bytes)
    };
    let entries = Vec::from_iter(walkdir::WalkDir::new(from).into_iter().flatten().map(read));
    let began = now_ms();
    for (path, bytes) in entries {
        bytes.map_or_else(|| fs::create_dir(&path), |bytes| fs::write(&path, bytes)).unwrap();
    }
    nix::unistd::syncfs(File::open(to).unwrap()).unwrap();
    now_ms() - began
}
