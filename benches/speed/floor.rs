//! The least that the queue's promises cost: a loop that only writes each job's files, syncs those that gpudibs syncs,
//! and runs the job's shell. It has no runner and no supervisor, reads nothing, and probes no card.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::harness::Lab;

/// Every file gets this content, which fits one block of the disk as theirs does.
const RECORD: [u8; 1000] = [b' '; 1000];

/// Submits so many copies of the shell text, and runs them on so many cards.
pub fn run_jobs(lab: &Lab, text: &str, jobs: usize, cards: usize) {
    let pool = &tempfile::tempdir_in(lab.root()).unwrap().keep();
    let folders = submit(pool, jobs).unwrap();
    std::thread::scope(|scope| {
        for (card, folders) in folders.chunks(jobs.div_ceil(cards)).enumerate() {
            let lock = pool.join(format!("locks/{card}"));
            scope.spawn(move || folders.iter().for_each(|job| run(lab, text, pool, job, &lock).unwrap()));
        }
    });
}

/// Returns the jobs' folders.
fn submit(pool: &Path, jobs: usize) -> io::Result<Vec<PathBuf>> {
    for folder in ["jobs", "members", "tickets", "active", "recent", "locks"] {
        fs::create_dir(pool.join(folder))?;
    }
    let folders = Vec::from_iter((0..jobs).map(|number| pool.join(format!("jobs/{number}"))));
    for job in &folders {
        fs::create_dir(job)?;
        let own = ["job.json", "env", "status"].map(|name| job.join(name));
        let listed = ["members", "tickets"].map(|folder| entry_for(job, pool, folder));
        own.iter().chain(&listed).try_for_each(|path| fs::write(path, RECORD))?;
    }
    nix::unistd::syncfs(File::open(pool)?)?;
    Ok(folders)
}

fn run(lab: &Lab, text: &str, pool: &Path, job: &Path, lock: &Path) -> io::Result<()> {
    let (stdout, stderr) = (File::create(job.join("stdout.log"))?, File::create(job.join("stderr.log"))?);
    publish_synced(lock)?;
    fs::create_dir(job.join("output"))?;
    File::create(entry_for(job, pool, "active"))?;
    publish_synced(&job.join("claim.json"))?;
    File::open(job)?.sync_all()?;
    ["launch.sh", "pid", "status"].iter().try_for_each(|name| replace(&job.join(name)))?;

    let mut shell = lab.program("/bin/bash").args(["-c", text]).stdout(stdout).stderr(stderr).spawn()?;
    fs::remove_file(entry_for(job, pool, "tickets"))?;
    assert!(shell.wait()?.success());

    replace(&job.join("exit_code"))?;
    publish_synced(&job.join("end.json"))?;
    fs::rename(lock, lock.with_extension("released"))?;
    replace(&job.join("status"))?;
    fs::rename(entry_for(job, pool, "active"), entry_for(job, pool, "recent"))
}

fn entry_for(job: &Path, pool: &Path, folder: &str) -> PathBuf {
    pool.join(folder).join(job.file_name().unwrap())
}

fn publish_synced(path: &Path) -> io::Result<()> {
    let draft = path.with_extension("draft");
    let mut file = File::create(&draft)?;
    file.write_all(&RECORD).and_then(|()| file.sync_data())?;
    fs::hard_link(&draft, path).and_then(|()| fs::remove_file(&draft))
}

fn replace(path: &Path) -> io::Result<()> {
    let draft = path.with_extension("draft");
    fs::write(&draft, RECORD).and_then(|()| fs::rename(&draft, path))
}
