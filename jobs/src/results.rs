//! A job's results: its folder `output/`, its artifacts, whatever else it wrote into its attempts' folders, and
//! its output in a snapshot that it had to itself.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpudibs_pool::folders::{self, Listed};
use gpudibs_pool::{OsText, Result, Timestamp, WithPath, record};
use serde::{Deserialize, Serialize};

use crate::artifacts::{self, Artifact, Taken};
use crate::frozen::FrozenTree;
use crate::{Attempt, Spec, State, files, privacy};

/// In a harvest: what the job wrote into its snapshot.
const SNAPSHOT: &str = "snapshot";

#[derive(Default)]
pub struct Results {
    pub files: Vec<ResultFile>,
    /// The declared results that cannot be had, each with why.
    pub missing: Vec<String>,
}

pub struct ResultFile {
    /// Its path in a harvest, such as `output/model.pt` or `attempt-1/artifacts/log.txt`.
    pub name: PathBuf,
    pub path: PathBuf,
    pub about: Metadata,
    pub standing: Standing,
    /// For an artifact: its record, and where the job wrote it.
    pub origin: Option<(Artifact, PathBuf)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Current,
    /// A later attempt has written the same name, or has run other code.
    Superseded,
    /// Another job may have written it.
    Overlapped,
}

/// `left-on-host.json`: what an attempt wrote beside its code on a host without the shared disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeftOnHost {
    pub root: OsText,
    pub names: Vec<OsText>,
}

#[derive(Default, Serialize, Deserialize)]
struct Harvests {
    folders: Vec<OsText>,
}

impl Results {
    /// Collects a job's results. `attempts` are all of its attempts, oldest first.
    pub fn of(attempts: &[Attempt]) -> Result<Results> {
        let (mut results, mut unmatched) = (Results::default(), None::<BTreeMap<String, String>>);
        let Some(last) = attempts.last() else { return Ok(results) };
        let (last_spec, mut names) = (last.spec()?, HashSet::new());
        for attempt in attempts.iter().rev() {
            let (spec, has_this_code) =
                (attempt.spec()?, attempt.id.number >= last_spec.first_with_this_code());
            let taken = taken_in(attempt, &spec)?;
            let mut found = files_of(attempt, &spec, taken.as_ref())?;
            for file in &mut found {
                let is_current = file.name.starts_with(files::OUTPUT) && attempt.id.number == 1
                    || (has_this_code
                        && !file.name.starts_with(files::EARLIER_OUTPUT)
                        && !names.contains(&file.name));
                if file.standing == Standing::Current && !is_current {
                    file.standing = Standing::Superseded;
                    file.name = Path::new(&format!("attempt-{}", attempt.id.number)).join(&file.name);
                }
            }
            names.extend(found.iter().map(|file| file.name.clone()));
            results.files.append(&mut found);
            let Some(taken) = taken.filter(|_| has_this_code) else { continue };
            for artifact in &taken.files {
                // An earlier version must not stand in for one that is lost.
                if names.insert(Path::new(files::ARTIFACTS).join(artifact.name.as_path())) {
                    results.missing.push(why_lost(attempt, &spec, artifact));
                }
            }
            match &mut unmatched {
                Some(unmatched) => unmatched.retain(|pattern, _| taken.unmatched.contains_key(pattern)),
                None => {
                    results.missing.extend(taken.problems);
                    unmatched = Some(taken.unmatched);
                }
            }
        }
        results
            .missing
            .extend(unmatched.into_iter().flatten().map(|(pattern, why)| format!("{pattern}: {why}")));
        results.files.extend(in_own_snapshot(attempts, &last_spec)?);
        Ok(results)
    }
}

/// What lies in one attempt's folder, and its large artifacts that are still as it left them.
fn files_of(attempt: &Attempt, spec: &Spec, taken: Option<&Taken>) -> Result<Vec<ResultFile>> {
    let mut recorded: BTreeMap<PathBuf, &Artifact> = BTreeMap::new();
    for artifact in taken.iter().flat_map(|taken| &taken.files) {
        let folder = if artifact.overlaps.is_some() { files::OVERLAPPED } else { files::ARTIFACTS };
        recorded.insert(Path::new(folder).join(artifact.name.as_path()), artifact);
    }
    let origin =
        |artifact: &Artifact| (artifact.clone(), spec.run_dir().as_path().join(artifact.name.as_path()));
    let standing = |name: &Path| {
        if name.starts_with(files::OVERLAPPED) { Standing::Overlapped } else { Standing::Current }
    };
    let mut found = Vec::new();
    for Listed { name, about } in own_files(attempt)? {
        let (path, origin) = (attempt.dir.path().join(&name), recorded.remove(&name).map(origin));
        found.push(ResultFile { standing: standing(&name), name, path, about, origin });
    }
    for (name, artifact) in recorded.into_iter().filter(|(_, artifact)| !artifact.is_copied) {
        let (artifact, path) = origin(artifact);
        if let Some(about) = unchanged_at(&path, &artifact) {
            let origin = Some((artifact, path.clone()));
            found.push(ResultFile { standing: standing(&name), name, path, about, origin });
        }
    }
    Ok(found)
}

impl ResultFile {
    /// For a superseded file, its name while it was current.
    pub fn earlier_name(&self) -> Option<PathBuf> {
        let name: PathBuf = self.name.iter().skip(1).collect();
        let name = name
            .strip_prefix(files::EARLIER_OUTPUT)
            .map_or(name.clone(), |rest| Path::new(files::OUTPUT).join(rest));
        (self.standing == Standing::Superseded).then_some(name)
    }

    /// Whether the same content lies in one of these harvests, or in the workdir outside any snapshot.
    pub fn exists_elsewhere(&self, harvests: &[PathBuf], pool: &Path) -> bool {
        let is_copy = |folder: &PathBuf| {
            folder.join(&self.name).metadata().is_ok_and(|it| folders::are_copies(&it, &self.about))
        };
        let is_in_workdir = |(artifact, path): &(Artifact, PathBuf)| {
            unchanged_at(path, artifact).is_some() && is_outside(path, pool)
        };
        self.origin.as_ref().is_some_and(is_in_workdir)
            || harvests.iter().filter(|it| is_outside(it, pool)).any(is_copy)
    }
}

fn is_outside(path: &Path, pool: &Path) -> bool {
    path.canonicalize().ok().zip(pool.canonicalize().ok()).is_some_and(|(path, pool)| !path.starts_with(pool))
}

/// The file's metadata, fetched anew, if it is still as the attempt left it.
pub fn unchanged_at(path: &Path, artifact: &Artifact) -> Option<Metadata> {
    folders::refresh_parents(path);
    path.is_file()
        .then(|| File::open(path).ok()?.metadata().ok())?
        .filter(|about| artifact.is_unchanged(about))
}

/// `None` unless the attempt has run and ended, and has patterns.
fn taken_in(attempt: &Attempt, spec: &Spec) -> Result<Option<Taken>> {
    match attempt.state()? {
        _ if spec.artifacts.is_empty() => Ok(None),
        State::Ended(Some(run), _) if run.unshared.is_some() => record::read(&attempt.dir, files::TAKEN),
        State::Ended(Some(_), _) => artifacts::taken_by(attempt, spec).map(Some),
        _ => Ok(None),
    }
}

fn why_lost(attempt: &Attempt, spec: &Spec, artifact: &Artifact) -> String {
    let Some(other) = &artifact.overlaps else {
        let why = if artifact.is_copied {
            "its copy has been deleted"
        } else {
            "it has changed since the job ended"
        };
        return format!("{}: {why}", artifact.name);
    };
    let folder = if artifact.is_copied {
        attempt.dir.join(files::OVERLAPPED)
    } else {
        spec.run_dir().as_path().into()
    };
    format!(
        "{}: {} {} ran at the same time with the same artifact, so either may have written it; it is kept in {}",
        artifact.name,
        other.name(),
        other.short(),
        folder.display()
    )
}

/// The files in an attempt's folder that are not gpudibs's own.
pub fn own_files(attempt: &Attempt) -> Result<Vec<Listed>> {
    let mut files = Vec::new();
    for (name, about) in own_entries(attempt)? {
        if about.is_file() {
            files.push(Listed { name, about });
        } else if about.is_dir() {
            let inside = folders::files_and_inner_links(&attempt.dir.path().join(&name))?.into_iter();
            files.extend(inside.map(|file| Listed { name: name.join(file.name), ..file }));
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(files)
}

fn own_entries(attempt: &Attempt) -> Result<Vec<(PathBuf, Metadata)>> {
    let folder = attempt.dir.path();
    let entries = fs::read_dir(folder).with_path("list", folder)?.flatten();
    let own = entries.filter(|entry| !files::is_record(entry.file_name().as_ref()));
    Ok(own.filter_map(|entry| Some((entry.file_name().into(), entry.metadata().ok()?))).collect())
}

/// Everyone can enter an attempt's folder, so what a private job has written there gets the mode of its logs.
pub fn close_own_files(attempt: &Attempt, spec: &Spec) -> Result<()> {
    let allowed = privacy::executable(spec.file_mode);
    for (name, about) in if spec.is_private() { own_entries(attempt)? } else { Vec::new() } {
        if !about.is_symlink() && about.mode() & 0o777 & !allowed != 0 {
            let path = attempt.dir.path().join(name);
            fs::set_permissions(&path, Permissions::from_mode(about.mode() & allowed))
                .with_path("set the mode of", &path)?;
        }
    }
    Ok(())
}

/// The files that the job wrote into a snapshot of its own. Files inherited from a dependency are older than the job's
/// start, and so are left out.
fn in_own_snapshot(attempts: &[Attempt], spec: &Spec) -> Result<Vec<ResultFile>> {
    let first = attempts.iter().find(|attempt| attempt.id.number >= spec.first_with_this_code());
    let root = spec
        .snapshot
        .as_ref()
        .filter(|it| it.is_exclusive && it.copy.as_path().is_dir())
        .map(|it| it.copy.as_path());
    let Some((root, started_at)) = root.zip(first.and_then(|first| first.written_at(files::CLAIM))) else {
        return Ok(Vec::new());
    };
    let mut output = FrozenTree::around(root)?.output()?;
    output.retain(|file| folders::stays_inside(&file.name) && Timestamp::of_write(&file.about) >= started_at);
    let result = |Listed { name, about }| ResultFile {
        path: root.join(&name),
        name: Path::new(SNAPSHOT).join(name),
        about,
        standing: Standing::Current,
        origin: None,
    };
    Ok(output.into_iter().map(result).collect())
}

/// The folders into which a job has been harvested, as recorded in its first attempt's folder.
pub fn harvests(first: &Attempt) -> Result<Vec<PathBuf>> {
    let harvests: Harvests = record::read(&first.dir, files::HARVESTS)?.unwrap_or_default();
    Ok(harvests.folders.into_iter().map(|folder| folder.0.into()).collect())
}

pub fn note_harvest(first: &Attempt, folder: &Path) -> Result<()> {
    let known = harvests(first)?;
    if known.iter().any(|known| known == folder) {
        return Ok(());
    }
    let folders = known.iter().map(OsText::new).chain([OsText::new(folder)]).collect();
    first.dir.replace_with_mode(files::HARVESTS, &record::encode(&Harvests { folders }), privacy::OWNER)
}
