//! The code that has been sent to this host: `<sync path>/<user>/<project>/.gpudibs/<tree>/`.
//!
//! Each version gets a tree of its own, which rsync fills under another name. So no push touches the code of a
//! running job, and nothing is ever deleted but an unfinished draft.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use gpudibs_pool::{Dir, OsText, Pool, Result, Timestamp, WithPath, digest, random_hex};

use super::{CodeWish, Tidings, Tree, expand};

const TREES: &str = ".gpudibs";
const PINS: &str = "pins";
const DRAFT: &str = ".new-";

/// It is locked while its session lasts, and removed unless it is kept.
pub struct Draft {
    trees: Dir,
    name: String,
    _lock: File,
}

pub fn find(pool: &Pool, wish: &CodeWish, draft: &mut Option<Draft>) -> Result<Tidings> {
    let (trees, pins) = (trees_of(wish)?, pool.my_folder(PINS)?);
    let pinned = pins.read(&wish.pin, 256)?.map(|name| String::from_utf8_lossy(&name).into_owned());
    let known = pinned
        .filter(|name| trees.join(name).is_dir())
        .or_else(|| intact_tree(&trees, wish.version.as_deref()?));
    if let Some(name) = known {
        return hand_out(pool, wish, &trees, &name).map(Tidings::HasCode);
    } else if wish.version.is_none() {
        return Ok(Tidings::LacksCode);
    } else if which::which("rsync").is_err() {
        return Ok(Tidings::LacksRsync);
    }
    let newest = trees.names()?.into_iter().max();
    let basis = newest.map(|name| OsText::new(trees.join(&name)));
    Ok(Tidings::WantsCode { draft: OsText::new(draft.insert(Draft::new(trees)?).path()), basis })
}

impl Draft {
    fn new(trees: Dir) -> Result<Draft> {
        // Keeps a draft that has no lock yet from looking abandoned.
        let turn = trees.to_file()?;
        turn.lock().with_path("lock", trees.path())?;
        for entry in fs::read_dir(trees.path()).with_path("list", trees.path())?.flatten() {
            let is_abandoned = || File::open(entry.path()).is_ok_and(|draft| draft.try_lock().is_ok());
            if entry.file_name().as_bytes().starts_with(DRAFT.as_bytes()) && is_abandoned() {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let name = format!("{DRAFT}{}", random_hex());
        let lock = trees.make_child(&name, 0o755)?.to_file()?;
        lock.lock().and(turn.unlock()).with_path("lock", trees.join(&name))?;
        Ok(Draft { trees, name, _lock: lock })
    }

    fn path(&self) -> PathBuf {
        self.trees.join(&self.name)
    }

    pub fn keep(self, pool: &Pool, wish: &CodeWish) -> Result<Tree> {
        let mut files = Vec::new();
        list(&self.path(), Path::new(""), &mut files).with_path("list", self.path())?;
        let name = format!("{}_{}", Timestamp::now().compact(), &random_hex()[..8]);
        self.trees.rename(&self.name, &self.trees, &name)?;
        if let Some(version) = &wish.version {
            let files = Vec::from_iter(files.iter().map(|path| path.as_os_str().as_bytes()));
            let state = state_of(&self.trees.join(&name), &files);
            let record = [&[name.as_bytes(), state.as_bytes()], &files[..]].concat().join(&0);
            self.trees.replace_unsynced(&format!(".{version}"), &record)?;
        }
        hand_out(pool, wish, &self.trees, &name)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.path());
    }
}

fn trees_of(wish: &CodeWish) -> Result<Dir> {
    let top = expand(Path::new(&wish.sync_path));
    if !top.is_dir() {
        fs::create_dir_all(&top).with_path("create", &top)?;
        Dir::open(&top)?.set_mode(if wish.sync_path.starts_with('/') { 0o1777 } else { 0o700 })?;
    }
    let mine = Dir::open(&top)?.ensure_child(&wish.user, 0o700)?.mine_alone()?;
    // The user may have linked it to a larger disk.
    let project = mine.join(&wish.project);
    fs::create_dir_all(&project).with_path("create", &project)?;
    Dir::open(&project)?.ensure_child(TREES, 0o755)
}

/// The tree of that version, unless a job or its user has changed what was sent.
fn intact_tree(trees: &Dir, version: &str) -> Option<String> {
    let record = fs::read(trees.join(&format!(".{version}"))).ok()?;
    let [name, state, files @ ..] = &Vec::from_iter(record.split(|&byte| byte == 0))[..] else { return None };
    let name = str::from_utf8(name).ok().filter(|name| trees.join(name).is_dir())?;
    (state_of(&trees.join(name), files).as_bytes() == *state).then(|| name.into())
}

fn state_of(tree: &Path, files: &[&[u8]]) -> String {
    let about = |name: &&[u8]| {
        let about = tree.join(OsStr::from_bytes(name)).symlink_metadata().ok()?;
        Some([about.len(), about.mode().into(), about.mtime() as u64, about.mtime_nsec() as u64])
    };
    digest(&Vec::from_iter(files.iter().filter_map(about).flatten().flat_map(u64::to_le_bytes)))
}

fn list(tree: &Path, folder: &Path, files: &mut Vec<PathBuf>) -> std::io::Result<()> {
    for entry in fs::read_dir(tree.join(folder))? {
        let entry = entry?;
        match folder.join(entry.file_name()) {
            path if entry.file_type()?.is_dir() => list(tree, &path, files)?,
            path => files.push(path),
        }
    }
    Ok(())
}

fn hand_out(pool: &Pool, wish: &CodeWish, trees: &Dir, name: &str) -> Result<Tree> {
    let (path, project) = (trees.join(name), trees.path().parent().unwrap_or(trees.path()));
    pool.my_folder(PINS)?.replace_unsynced(&wish.pin, name.as_bytes())?;
    link_what_it_lacks(&path, project);
    Ok(Tree { path: OsText::new(path), project: OsText::new(project) })
}

/// A link never replaces what is there.
fn link_what_it_lacks(tree: &Path, project: &Path) {
    for entry in fs::read_dir(project).into_iter().flatten().flatten() {
        let (kept, here) = (entry.path(), tree.join(entry.file_name()));
        match here.symlink_metadata() {
            Ok(about) if about.is_dir() => link_what_it_lacks(&here, &kept),
            Err(_) if ![TREES, "__pycache__"].iter().any(|name| kept.ends_with(name)) => {
                drop(symlink(kept, here))
            }
            _ => {}
        }
    }
}
