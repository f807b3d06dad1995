//! A job's files on this host: what it is sent from earlier attempts, and what goes back to the lab's pool.
//!
//! | in the small pool | holds |
//! |---|---|
//! | `output/<job>/` | `GPUDIBS_OUTPUT`, for as long as an attempt of the job is here |
//! | `inbox/<attempt>/` | what has been sent for an attempt |

use std::path::PathBuf;

use gpudibs_jobs::frozen::FrozenTree;
use gpudibs_jobs::results::{self, LeftOnHost};
use gpudibs_jobs::{Attempt, AttemptId, JobId, Spec, artifacts, files};
use gpudibs_pool::{Dir, OsText, Pool, Result, Timestamp, folders};
use gpudibs_protocol::synced::Results;

use super::code::take_turn;

/// The most files that are reported to the lab's pool as left on this host.
const MOST_LEFT: usize = 10_000;

fn folder(pool: &Pool, name: &str) -> Result<Dir> {
    Dir::open(pool.path())?.ensure_child(name, 0o700)
}

pub fn make_inbox(pool: &Pool, id: &AttemptId) -> Result<PathBuf> {
    Ok(folder(pool, "inbox")?.ensure_child(&id.to_string(), 0o700)?.path().into())
}

/// Makes the job's output folder and calls `publish`, under a lock so that nobody removes the folder in between.
pub fn with_output_folder(
    pool: &Pool,
    job: &JobId,
    publish: impl FnOnce(OsText) -> Result<Attempt>,
) -> Result<Attempt> {
    let outputs = folder(pool, "output")?;
    let _turn = take_turn(&outputs)?;
    publish(OsText::new(outputs.ensure_child(job.as_str(), 0o755)?.path()))
}

/// Removes a deleted attempt's inbox, and its job's output folder unless another attempt of the job is here.
pub fn remove_files(pool: &Pool, id: &AttemptId) -> Result<()> {
    folders::remove_tree(&folder(pool, "inbox")?.join(&id.to_string()))?;
    let outputs = folder(pool, "output")?;
    let _turn = take_turn(&outputs)?;
    if pool.jobs()?.names()?.iter().filter_map(|name| AttemptId::parse(name)).any(|other| other.job == id.job)
    {
        return Ok(());
    }
    folders::remove_tree(&outputs.join(id.job.as_str()))
}

pub fn list(pool: &Pool, id: &AttemptId) -> Result<Results> {
    let attempt = Attempt::open_mine(pool, id)?;
    let spec = attempt.spec()?;
    // The variables may hold secrets, so they go now, in case no `Forget` request ever removes the folder.
    attempt.dir.remove(files::ENVIRONMENT)?;
    let names =
        |files: Vec<folders::Listed>| Vec::from_iter(files.into_iter().map(|file| OsText::new(file.name)));
    let taken = (!spec.artifacts.is_empty()).then(|| artifacts::taken_by(&attempt, &spec)).transpose()?;
    let in_place = taken.iter().flat_map(|taken| &taken.files).filter(|it| {
        let is_unchanged =
            || results::unchanged_at(&spec.run_dir().as_path().join(it.name.as_path()), it).is_some();
        !it.is_copied && it.overlaps.is_none() && is_unchanged()
    });
    let output_dir = spec.output_dir(attempt.parent());
    // A file that is still in the inbox was never given to the job.
    let sent = spec
        .inheritance
        .iter()
        .flat_map(|it| &it.output)
        .flat_map(|sent| sent.names.iter().map(move |name| (sent, name)));
    let deleted = sent.filter(|(sent, name)| {
        [sent.folder.as_path(), &output_dir].iter().all(|folder| !folder.join(name.as_path()).exists())
    });
    Ok(Results {
        job_dir: OsText::new(attempt.dir.path()),
        records: Results::RECORDS
            .into_iter()
            .filter(|name| attempt.dir.has(name).unwrap_or(true))
            .map(OsText::new)
            .collect(),
        own: names(results::own_files(&attempt)?),
        output: names(folders::files_and_inner_links(&output_dir)?),
        deleted: deleted.map(|(_, name)| name.clone()).collect(),
        output_dir: OsText::new(&output_dir),
        workdir: spec.run_dir().clone(),
        in_place: in_place.map(|it| it.name.clone()).collect(),
        left: left_in_tree(&attempt, &spec),
        taken,
    })
}

fn left_in_tree(attempt: &Attempt, spec: &Spec) -> LeftOnHost {
    let root = spec.snapshot.as_ref().map_or(spec.run_dir(), |tree| &tree.copy).clone();
    // The job may have deleted its tree, or closed a folder in it. Its results come back all the same.
    let output = FrozenTree::around(root.as_path()).and_then(|tree| tree.output()).unwrap_or_default();
    let started_at = attempt.written_at(files::CLAIM);
    let written = output.into_iter().filter(|file| Some(Timestamp::of_change(&file.about)) >= started_at);
    LeftOnHost { root, names: written.take(MOST_LEFT).map(|file| OsText::new(file.name)).collect() }
}
