//! The code that has been sent to this host: `<sync path>/<user>/<project>/.gpudibs/<tree>/`.
//!
//! Each version gets a [`FrozenTree`] of its own, which rsync fills under another name. So no push touches the code of
//! a running job. A **pin** ties the jobs of one command to the tree that the first of them was given.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpudibs_jobs::frozen::{FrozenTree, TREES};
use gpudibs_pool::{
    DRAFT_PREFIX, Dir, OsText, Pool, Result, Timestamp, WithPath, draft_name, random_hex, record,
};
use gpudibs_protocol::synced::{CodeLookup, CodeVersion, Tree};

use super::paths::expand;

pub(super) const PINS: &str = "pins";
/// The suffix, after a pin's name, of the file that holds the state of git.
pub(super) const GIT_STATE: &str = ".git";

/// A folder that rsync fills with new code. It is locked while this lives, and removed on drop unless it was kept.
pub struct CodeDraft {
    trees: Dir,
    name: String,
    _lock: File,
}

pub fn find(pool: &Pool, code: &CodeVersion, draft: &mut Option<CodeDraft>) -> Result<CodeLookup> {
    let (trees, pins) = (trees_of(code)?, pool.my_folder(PINS)?);
    // Keeps `prune` from removing a tree that is about to be pinned.
    let turn = take_turn(&trees)?;
    let pinned = pins.read(&code.pin, 256)?.map(|name| String::from_utf8_lossy(&name).into_owned());
    let known = pinned
        .filter(|name| FrozenTree::open(&trees.join(name)).is_ok_and(|tree| tree.root.is_dir()))
        .or_else(|| intact_tree(&trees, code.version.as_deref()?));
    if let Some(name) = known {
        return hand_out(pool, code, &trees, &name).map(CodeLookup::Found);
    } else if code.version.is_none() {
        return Ok(CodeLookup::Missing);
    } else if which::which("rsync").is_err() {
        return Ok(CodeLookup::NoRsync);
    }
    let newest = trees.names()?.into_iter().max();
    let basis =
        newest.and_then(|name| FrozenTree::open(&trees.join(&name)).ok()).map(|tree| OsText::new(tree.root));
    let root = draft.insert(CodeDraft::new(trees, &turn)?).root(code);
    Ok(CodeLookup::Wanted { draft: OsText::new(root), basis })
}

impl CodeDraft {
    /// `_turn` is the lock on `trees`. It keeps others from taking the new draft as abandoned before it is locked.
    fn new(trees: Dir, _turn: &File) -> Result<CodeDraft> {
        for entry in fs::read_dir(trees.path()).with_path("list", trees.path())?.flatten() {
            let is_abandoned = || File::open(entry.path()).is_ok_and(|draft| draft.try_lock().is_ok());
            if entry.file_name().as_bytes().starts_with(DRAFT_PREFIX.as_bytes()) && is_abandoned() {
                // An abandoned draft only wastes space, and the next draft tries again to remove it.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let name = draft_name();
        let lock = trees.make_child(&name, 0o755)?.to_file()?;
        lock.lock().with_path("lock", trees.join(&name))?;
        Ok(CodeDraft { trees, name, _lock: lock })
    }

    fn path(&self) -> PathBuf {
        self.trees.join(&self.name)
    }

    fn root(&self, code: &CodeVersion) -> PathBuf {
        self.path().join(&code.project)
    }

    pub fn keep(self, pool: &Pool, code: &CodeVersion) -> Result<Tree> {
        // rsync makes no folder for code that has no files.
        fs::create_dir_all(self.root(code)).with_path("create", self.root(code))?;
        FrozenTree::seal(&self.root(code))?;
        let name = format!("{}_{}", Timestamp::now().compact(), &random_hex()[..8]);
        self.trees.rename(&self.name, &self.trees, &name)?;
        if let Some(version) = &code.version {
            self.trees.replace_unsynced(&format!(".{version}"), name.as_bytes())?;
        }
        hand_out(pool, code, &self.trees, &name)
    }
}

impl Drop for CodeDraft {
    fn drop(&mut self) {
        // A draft that was kept has been renamed. Any other that stays is removed as abandoned by the next draft.
        let _ = fs::remove_dir_all(self.path());
    }
}

/// Locks the folder until the returned file is closed.
pub(super) fn take_turn(folder: &Dir) -> Result<File> {
    let turn = File::open(folder.path()).with_path("open", folder.path())?;
    turn.lock().with_path("lock", folder.path()).map(|()| turn)
}

fn trees_of(code: &CodeVersion) -> Result<Dir> {
    let top = expand(Path::new(&code.sync_path));
    if !top.is_dir() {
        fs::create_dir_all(&top).with_path("create", &top)?;
        Dir::open(&top)?.set_mode(if code.sync_path.starts_with('/') { 0o1777 } else { 0o700 })?;
    }
    let mine = Dir::open(&top)?.ensure_child(&code.user, 0o700)?.mine_alone()?;
    // The user may have linked it to a larger disk.
    let project = mine.join(&code.project);
    fs::create_dir_all(&project).with_path("create", &project)?;
    Dir::open(&project)?.ensure_child(TREES, 0o755)
}

/// The tree of that version, unless a job or its user has changed what was sent.
fn intact_tree(trees: &Dir, version: &str) -> Option<String> {
    let name = fs::read_to_string(trees.join(&format!(".{version}"))).ok()?;
    FrozenTree::open(&trees.join(&name)).ok()?.is_intact().then_some(name)
}

fn hand_out(pool: &Pool, code: &CodeVersion, trees: &Dir, name: &str) -> Result<Tree> {
    let (tree, project) =
        (FrozenTree::open(&trees.join(name))?, trees.path().parent().unwrap_or(trees.path()));
    let (pins, state_file) = (pool.my_folder(PINS)?, format!("{}{GIT_STATE}", code.pin));
    if pins.read(&code.pin, 256)?.as_deref() != Some(name.as_bytes()) {
        code.git.as_ref().map_or_else(
            || pins.remove(&state_file),
            |git| pins.replace_unsynced(&state_file, &record::encode(git)),
        )?;
    }
    pins.replace_unsynced(&code.pin, name.as_bytes())?;
    tree.link_missing(project)?;
    Ok(Tree {
        path: OsText::new(tree.root),
        project: OsText::new(project),
        git: record::read(&pins, &state_file)?,
    })
}
