//! A frozen tree: a copy of a checkout, made for `--snapshot` or sent to a host without the shared disk.
//!
//! ```text
//! <folder>/.gpudibs-manifest   the size and time of each file that was copied
//! <folder>/<checkout>/         the root: the copy, with links to what was left out
//! <folder>/<neighbour>         a link to each of the checkout's neighbours, so that ../data is found
//! ```
//!
//! Any file that is not as the manifest has it is **output**, which is the user's data.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use gpudibs_pool::folders::{self, IfChanging, Listed};
use gpudibs_pool::{Dir, OsText, Result, Timestamp, WithPath, digest, fault, random_hex};
use serde::{Deserialize, Serialize};

const MANIFEST: &str = ".gpudibs-manifest";
const BEING_DELETED: &str = ".old-";
/// Where a project's folder on a host keeps its frozen trees.
pub const TREES: &str = ".gpudibs";
/// Folders that programs make again by themselves.
const CACHES: [&str; 6] = ["__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".git", IMPORTS];
const VENV_PARTS: [&str; 11] = [
    "bin",
    "lib",
    "lib64",
    "include",
    "share",
    "etc",
    "man",
    "pyvenv.cfg",
    ".gitignore",
    ".lock",
    "CACHEDIR.TAG",
];
/// Beside the root: a link for each editable package whose folder has another name.
pub const IMPORTS: &str = ".gpudibs-imports";
/// Compiled code could be of another version of the source, and git would act on the original.
const NEVER_LINKED: [&str; 3] = ["__pycache__", ".git", TREES];
/// In a larger folder, such as /tmp, a checkout has no neighbours that it would count on.
const MOST_NEIGHBOURS: usize = 2000;
const SOURCE_ENDINGS: [&str; 20] = [
    "py", "pyx", "ipynb", "sh", "bash", "jl", "R", "lua", "js", "rs", "c", "cc", "cpp", "cu", "cuh", "h",
    "hpp", "go", "java", "m",
];

/// How `prune` was asked to treat frozen trees.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pruning {
    pub with_results: bool,
    pub dry_run: bool,
    /// A [`content_key`] for each artifact that is safe elsewhere.
    pub saved: BTreeSet<String>,
}

/// A result that exists nowhere else.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OnlyCopy {
    pub path: OsText,
    pub bytes: u64,
}

/// A key that is the same for a file and its copies. `name` is relative to the code's root.
pub fn content_key(name: &Path, about: &Metadata) -> String {
    digest(format!("{name:?} {} {}", about.len(), Timestamp::of_write(about)).as_bytes())
}

pub struct FrozenTree {
    pub folder: PathBuf,
    pub root: PathBuf,
    /// By each file's name from the root. An earlier release wrote none, and had no folder around the root.
    manifest: Option<HashMap<PathBuf, String>>,
}

impl FrozenTree {
    /// Writes the manifest, once the root has been filled with the copy.
    pub fn seal(root: &Path) -> Result<()> {
        let mut entries = vec![root.file_name().unwrap_or_default().as_bytes().to_vec()];
        for Listed { name, about } in folders::files_under(root, is_no_cache)? {
            entries.extend([name.as_os_str().as_bytes().into(), state_of(&about).into()]);
        }
        Dir::open(root.parent().unwrap_or(root))?.replace(MANIFEST, &entries.join(&0))
    }

    pub fn open(folder: &Path) -> Result<FrozenTree> {
        let Some(bytes) = Dir::open(folder)?.read_final(MANIFEST, 1 << 30)? else {
            return Ok(FrozenTree { folder: folder.into(), root: folder.into(), manifest: None });
        };
        let mut entries = bytes.split(|&byte| byte == 0).map(OsStr::from_bytes);
        let root = folder.join(entries.next().unwrap_or_default());
        let manifest =
            std::iter::from_fn(|| Some((entries.next()?.into(), entries.next()?.display().to_string())));
        Ok(FrozenTree { folder: folder.into(), root, manifest: Some(manifest.collect()) })
    }

    /// The folder of the tree that has this root.
    pub fn folder_around(root: &Path) -> &Path {
        root.parent().filter(|folder| folder.join(MANIFEST).exists()).unwrap_or(root)
    }

    pub fn around(root: &Path) -> Result<FrozenTree> {
        FrozenTree::open(FrozenTree::folder_around(root))
    }

    pub fn has_manifest(&self) -> bool {
        self.manifest.is_some()
    }

    /// Links each name that the original has and the tree lacks, and the original's neighbours.
    pub fn link_missing(&self, original: &Path) -> Result<()> {
        link_missing(&self.root, original).with_path("link the original into", &self.root)?;
        let beside = original.join("..");
        // A folder that cannot be listed has no neighbours to offer.
        let names = fs::read_dir(&beside).into_iter().flatten().flatten().take(MOST_NEIGHBOURS + 1);
        let names = Vec::from_iter(names.map(|entry| entry.file_name()));
        for name in names.iter().filter(|_| names.len() <= MOST_NEIGHBOURS && self.has_manifest()) {
            link_unless_there(&beside.join(name), &self.folder.join(name))
                .with_path("link into", &self.folder)?;
        }
        Ok(())
    }

    /// Whether every file that was copied is still as it was.
    pub fn is_intact(&self) -> bool {
        let is_unchanged = |name: &PathBuf| {
            self.root.join(name).symlink_metadata().is_ok_and(|about| self.is_code(name, &about))
        };
        self.root.is_dir() && self.manifest.as_ref().is_some_and(|manifest| manifest.keys().all(is_unchanged))
    }

    fn is_code(&self, name: &Path, about: &Metadata) -> bool {
        self.manifest.as_ref().and_then(|manifest| manifest.get(name)) == Some(&state_of(about))
    }

    /// What jobs have written, named from the root. What lies beside the root starts with `..`.
    pub fn output(&self) -> Result<Vec<Listed>> {
        let mut files = folders::files_under(&self.folder, is_no_cache)?;
        files.retain(|file| {
            file.name != Path::new(MANIFEST) && !is_part_of_venv(&self.folder.join(&file.name))
        });
        for file in &mut files {
            let path = self.folder.join(&file.name);
            file.name =
                path.strip_prefix(&self.root).map_or_else(|_| Path::new("..").join(&file.name), Into::into);
        }
        files.retain(|file| !self.is_code(&file.name, &file.about));
        Ok(files)
    }

    /// As [`FrozenTree::output`], but empty for a tree without a manifest, where output cannot be told from code.
    pub fn known_output(&self) -> Result<Vec<Listed>> {
        if self.has_manifest() { self.output() } else { Ok(Vec::new()) }
    }

    /// git's objects, if a job has made a commit in the tree.
    fn own_commits(&self) -> Result<Vec<Listed>> {
        let (objects, log) =
            (Path::new(".git/objects"), fs::read(self.root.join(".git/logs/HEAD")).unwrap_or_default());
        if self.root.join(".git").is_symlink() || !String::from_utf8_lossy(&log).contains("\tcommit") {
            return Ok(Vec::new());
        }
        let files = folders::files_under(&self.root.join(objects), |folder| !folder.ends_with("info"))?;
        Ok(files.into_iter().map(|file| Listed { name: objects.join(file.name), ..file }).collect())
    }

    /// The original's files of which a job has written another version here, each with when it did.
    pub fn rewritten_from(&self, original: &Path) -> Result<Vec<(OsText, Timestamp)>> {
        let differs = |file: &Listed| {
            let theirs = original.join(&file.name);
            self.has_manifest()
                && theirs.is_file()
                && !have_same_content(&self.root.join(&file.name), &theirs)
        };
        let entry = |file: Listed| (OsText::new(original.join(&file.name)), Timestamp::of_write(&file.about));
        Ok(self.output()?.into_iter().filter(differs).take(100).map(entry).collect())
    }

    /// Where a harvest has a file of [`FrozenTree::output`] that is no one job's result.
    pub fn name_in_harvest(&self, name: &Path) -> PathBuf {
        let beside_root = name.strip_prefix("..").map(PathBuf::from);
        let from_folder =
            beside_root.unwrap_or_else(|_| Path::new(self.root.file_name().unwrap_or_default()).join(name));
        Path::new("snapshots").join(self.folder.file_name().unwrap_or_default()).join(from_folder)
    }

    /// Removes the tree, unless that would lose output which the user has not given up. Returns the output that exists
    /// nowhere else. `original` is the checkout, where this machine has it.
    pub fn prune(&self, rule: &Pruning, original: Option<&Path>) -> Result<Vec<OnlyCopy>> {
        let is_saved = |file: &Listed| {
            let has_twin =
                |original: &Path| have_same_content(&self.root.join(&file.name), &original.join(&file.name));
            rule.saved.contains(&content_key(&file.name, &file.about)) || original.is_some_and(has_twin)
        };
        let only_copy =
            |file: Listed| OnlyCopy { path: OsText::new(self.root.join(file.name)), bytes: file.about.len() };
        let only_copies = Vec::from_iter(
            self.output()?
                .into_iter()
                .chain(self.own_commits()?)
                .filter(|file| !is_saved(file))
                .map(only_copy),
        );
        if !rule.dry_run && (rule.with_results || only_copies.is_empty()) {
            // The tree is renamed first, since a half-removed tree without its manifest would pass for output.
            let being_deleted = self.folder.with_file_name(format!("{BEING_DELETED}{}", random_hex()));
            fs::rename(&self.folder, &being_deleted).with_path("remove", &self.folder)?;
            fault::point("remove", &being_deleted);
            folders::remove_tree(&being_deleted)?;
        }
        Ok(only_copies)
    }

    /// Finishes the removals in a folder of trees that a crash has cut short.
    pub fn finish_deletions(trees: &Path) -> Result<()> {
        let mut entries = fs::read_dir(trees)
            .with_path("list", trees)?
            .flatten()
            .filter(|it| it.file_name().as_bytes().starts_with(BEING_DELETED.as_bytes()));
        entries.try_for_each(|entry| folders::remove_tree(&entry.path()))
    }

    /// Puts a file that an earlier job has left into the tree. It replaces neither source code nor newer output.
    pub fn inherit(&self, name: &Path, source: &Path) -> Result<()> {
        let (place, theirs) = (self.root.join(name), source.metadata().with_path("read", source)?);
        let is_wanted = match (place.symlink_metadata(), place.metadata()) {
            (Err(_), _) => true,
            (_, Ok(there)) if there.is_dir() || theirs.is_dir() || folders::are_copies(&there, &theirs) => {
                false
            }
            (Ok(own), _) if self.is_code(name, &own) => !is_source(name),
            (Ok(own), _) => self.leads_to_original(name) || own.modified().ok() < theirs.modified().ok(),
        };
        if !is_wanted {
            return Ok(());
        }
        self.make_own_folders(name).with_path("make room for", &place)?;
        match theirs.is_dir() {
            true => link_unless_there(source, &place).with_path("create", &place),
            false => {
                folders::copy_file(&File::open(source).with_path("read", source)?, &place, IfChanging::Fail)
            }
        }
    }

    /// Takes the checkout's version of a file out of the tree, since a newer one cannot be had.
    pub fn remove_outdated(&self, name: &Path) -> Result<()> {
        let place = self.root.join(name);
        let is_outdated = |about: Metadata| self.is_code(name, &about) || self.leads_to_original(name);
        if is_source(name) || !place.symlink_metadata().is_ok_and(is_outdated) {
            return Ok(());
        }
        self.make_own_folders(name).and_then(|()| fs::remove_file(&place)).with_path("remove", &place)
    }

    fn leads_to_original(&self, name: &Path) -> bool {
        name.ancestors().any(|part| self.root.join(part).is_symlink())
    }

    /// Turns each link on the way to a name into a folder of links, so that a change there spares the original.
    fn make_own_folders(&self, name: &Path) -> io::Result<()> {
        let mut folder = self.root.clone();
        for part in name.parent().into_iter().flatten() {
            folder.push(part);
            if folder.is_symlink() {
                let original = folder.canonicalize()?;
                fs::remove_file(&folder)?;
                fs::create_dir_all(&folder)?;
                link_missing(&folder, &original)?;
            }
        }
        fs::create_dir_all(folder)
    }
}

/// Whether a file's name shows that it is a program's text.
pub fn is_source(name: &Path) -> bool {
    name.extension().is_some_and(|ending| SOURCE_ENDINGS.iter().any(|known| ending == *known))
}

/// Whether the folder is a venv or a conda environment.
pub fn is_environment(folder: &Path) -> bool {
    ["pyvenv.cfg", "conda-meta"].iter().any(|mark| folder.join(mark).exists())
}

/// Large files are not read, and so count as different.
fn have_same_content(a: &Path, b: &Path) -> bool {
    let read = |path: &Path| {
        path.metadata()
            .ok()
            .filter(|about| about.is_file() && about.len() < 16 << 20)
            .and_then(|_| fs::read(path).ok())
    };
    read(b).is_some_and(|content| read(a) == Some(content))
}

fn is_no_cache(folder: &Path) -> bool {
    !CACHES.iter().any(|name| folder.ends_with(name))
        && folder.extension().is_none_or(|ending| ending != "egg-info")
        && !folder.join("conda-meta").exists()
        && !is_part_of_venv(folder)
}

/// A job may write its results into the folder in which it has made a venv.
fn is_part_of_venv(path: &Path) -> bool {
    VENV_PARTS.iter().any(|part| path.ends_with(part)) && path.with_file_name("pyvenv.cfg").exists()
}

fn state_of(about: &Metadata) -> String {
    format!("{} {:o} {}.{}", about.len(), about.mode(), about.mtime(), about.mtime_nsec())
}

fn link_missing(folder: &Path, original: &Path) -> io::Result<()> {
    // What the original lacks, or keeps closed, has nothing to link to.
    for entry in fs::read_dir(original).into_iter().flatten().flatten() {
        let here = folder.join(entry.file_name());
        match here.symlink_metadata() {
            Ok(about) if about.is_dir() && !here.ends_with(".git") => link_missing(&here, &entry.path())?,
            Ok(_) => {}
            Err(_) => link_unless_there(&entry.path(), &here)?,
        }
    }
    Ok(())
}

fn link_unless_there(target: &Path, link: &Path) -> io::Result<()> {
    if NEVER_LINKED.iter().any(|name| link.ends_with(name)) {
        return Ok(());
    }
    match symlink(target, link) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        linked => linked,
    }
}
