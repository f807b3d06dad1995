//! What `launch.sh` has the helper do before a job's setup. It may take long, and so is part of the job: a cancel
//! and the time limit end it, and no submit waits for it.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use gpudibs_jobs::frozen::FrozenTree;
use gpudibs_jobs::inheritance::{self, Destination};
use gpudibs_jobs::{Attempt, LeftFiles, Spec, artifacts, files, git};
use gpudibs_pool::{Dir, Result, WithPath, polling};

pub fn is_needed(spec: &Spec) -> bool {
    !spec.artifacts.is_empty() || inheritance::is_possible(spec) || looks_at_git(spec)
}

/// Whether the helper records the state of git. A host without the shared disk gets no `.git`, so the launcher does.
fn looks_at_git(spec: &Spec) -> bool {
    spec.git_commit.is_some() && spec.output.is_none()
}

/// Prepares the job, and returns notes to print for its user.
pub fn prepare(job_dir: &Path) -> Result<Vec<String>> {
    let attempt = Attempt::at(job_dir)?;
    let (spec, jobs) = (attempt.spec()?, Dir::open(attempt.parent())?);
    if looks_at_git(&spec) {
        note_code(&jobs, &attempt, &spec)?;
    }
    let notes = if inheritance::is_possible(&spec) { inherit(&jobs, &spec)? } else { Vec::new() };
    if !spec.artifacts.is_empty() {
        artifacts::note_baseline(&attempt, &spec)?;
    }
    if spec.needs.spans_hosts() {
        attempt.dir.ensure_child(files::NODES, 0o755)?.touch(files::PREPARED)?;
    }
    Ok(notes)
}

/// On a further host of a job across hosts: waits until the first has prepared it. If that fails, this node is stopped.
pub fn await_prepared(job_dir: &Path) -> Result<()> {
    let (nodes, began) = (Attempt::at(job_dir)?.dir.existing_child(files::NODES)?, Instant::now());
    while !nodes.has(files::PREPARED)? {
        polling::pause(began, Duration::from_millis(500));
        nodes.refresh();
    }
    Ok(())
}

fn note_code(jobs: &Dir, attempt: &Attempt, spec: &Spec) -> Result<()> {
    let run_dir = spec.run_dir().as_path();
    let Some(checkout) = git::checkout_around(run_dir) else { return Ok(()) };
    let state = match &spec.snapshot {
        Some(snapshot)
            if checkout.starts_with(snapshot.copy.as_path()) && !checkout.join(".git").is_symlink() =>
        {
            git::state(checkout, None)
        }
        // The snapshot has no `.git` of its own, so only the commit in the spec is known.
        Some(_) => gpudibs_jobs::CodeState { commit: spec.git_commit.clone(), ..Default::default() },
        None => {
            let submitted_at =
                Attempt::open(jobs, &spec.job_id.attempt(1))?.and_then(|first| first.written_at(files::SPEC));
            git::state(checkout, spec.git_commit.as_deref().zip(submitted_at))
        }
    };
    attempt.set_code_state(&state, spec.file_mode)
}

fn inherit(jobs: &Dir, spec: &Spec) -> Result<Vec<String>> {
    let Some(snapshot) = &spec.snapshot else {
        return inheritance::check_checkout(
            &inheritance::gather(jobs, spec, Destination::Checkout, Vec::new)?,
            spec,
        );
    };
    let (copy, original) = (snapshot.copy.as_path(), snapshot.original.as_path());
    let gather = || {
        inheritance::gather(jobs, spec, Destination::Snapshot(copy), || {
            inheritance::not_linked_by(copy, original)
        })
    };
    let left = spec.inheritance.as_deref().cloned().map_or_else(gather, Ok)?;
    left.output.iter().try_for_each(|sent| restore_output(sent, &spec.output_dir(jobs.path())))?;
    inheritance::apply(&left, &FrozenTree::around(copy)?)
}

/// Moves output of an earlier attempt into the output folder, unless the host already has a copy at least as new.
fn restore_output(sent: &LeftFiles, output: &Path) -> Result<()> {
    let written = |path: &Path| path.metadata().and_then(|about| about.modified()).ok();
    for name in &sent.names {
        let (from, to) = (sent.folder.as_path().join(name.as_path()), output.join(name.as_path()));
        if written(&to) < written(&from) {
            to.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::rename(from, &to))
                .with_path("write", &to)?;
        }
    }
    Ok(())
}
