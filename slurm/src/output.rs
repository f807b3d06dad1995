//! `slurm.out`: what Slurm and the batch script print, and what can be learnt from it.

use gpudibs_jobs::{Attempt, Stop, files};
use gpudibs_pool::{Pool, text};

use crate::state::SlurmState;

/// Under `users/<user>/`. Slurm writes there, since the tasks of an array cannot each name a folder.
pub const OUTPUT_FOLDER: &str = "slurm";

const STARTS_AGAIN: &str = "gpudibs: Slurm has started the script again";

/// Moves what Slurm and the batch script have printed into the attempt's folder.
pub fn collect_output(pool: &Pool, attempt: &Attempt, slurm_job_id: &str) {
    let name = format!("{slurm_job_id}.out");
    // Slurm may never have started the script, or this has been done before.
    let _ = pool
        .my_folder(OUTPUT_FOLDER)
        .and_then(|folder| folder.rename(&name, &attempt.dir, files::SLURM_OUTPUT));
}

/// Why Slurm has stopped the attempt, by what it printed then. That outlasts the controller's memory.
pub fn stop_in_output(attempt: &Attempt) -> Option<Stop> {
    let output = attempt.tail_of(files::SLURM_OUTPUT);
    SlurmState::in_output(String::from_utf8_lossy(&output).rsplit(STARTS_AGAIN).next()?)?.stop()
}

/// What the batch script has printed of a module that it could not load. bash goes on after that.
pub fn module_fault(attempt: &Attempt) -> Option<String> {
    const SIGNS: [&str; 4] = [
        "module: command not found",
        "ml: command not found",
        "Lmod has detected the following error",
        "Unable to locate a modulefile",
    ];
    let output = attempt.tail_of(files::SLURM_OUTPUT);
    String::from_utf8_lossy(&output)
        .lines()
        .find(|line| SIGNS.iter().any(|sign| line.contains(sign)))
        .map(|line| text::clipped(&text::printable(line), 300))
}

/// Prints a line after which an earlier stop in `slurm.out` no longer counts. Slurm may have stopped the batch script
/// before it got to the attempt, and then started it again.
pub fn disown_earlier_stop(attempt: &Attempt) {
    if stop_in_output(attempt).is_some() {
        eprintln!("{STARTS_AGAIN}");
    }
}
