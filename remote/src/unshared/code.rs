//! The code that has been sent to this host: `<sync path>/<user>/<project>/.gpudibs/<tree>/`.
//!
//! Each version gets a [`FrozenTree`] of its own, which rsync fills under another name. So no push touches the code of
//! a running job. A **pin** ties the jobs of one command to the tree that the first of them was given.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gpudibs_jobs::frozen::{FrozenTree, TREES};
use gpudibs_pool::{Dir, OsText, Pool, Result, Timestamp, WithPath, random_hex, record};

use super::{CodeWish, Tidings, Tree, expand};

pub(super) const PINS: &str = "pins";
const DRAFT: &str = ".new-";
/// After a pin's name: the file that has the state of git.
pub(super) const GIT_STATE: &str = ".git";

/// It is locked while its session lasts, and removed unless it is kept.
pub struct Draft {
    trees: Dir,
    name: String,
    _lock: File,
}

pub fn find(pool: &Pool, wish: &CodeWish, draft: &mut Option<Draft>) -> Result<Tidings> {
    let (trees, pins) = (trees_of(wish)?, pool.my_folder(PINS)?);
    // Keeps `prune` from removing a tree that is about to be pinned.
    let turn = take_turn(&trees)?;
    let pinned = pins.read(&wish.pin, 256)?.map(|name| String::from_utf8_lossy(&name).into_owned());
    let known = pinned
        .filter(|name| FrozenTree::open(&trees.join(name)).is_ok_and(|tree| tree.root.is_dir()))
        .or_else(|| intact_tree(&trees, wish.version.as_deref()?));
    if let Some(name) = known {
        return hand_out(pool, wish, &trees, &name).map(Tidings::HasCode);
    } else if wish.version.is_none() {
        return Ok(Tidings::LacksCode);
    } else if which::which("rsync").is_err() {
        return Ok(Tidings::LacksRsync);
    }
    let newest = trees.names()?.into_iter().max();
    let basis =
        newest.and_then(|name| FrozenTree::open(&trees.join(&name)).ok()).map(|tree| OsText::new(tree.root));
    let root = draft.insert(Draft::new(trees, &turn)?).root(wish);
    Ok(Tidings::WantsCode { draft: OsText::new(root), basis })
}

impl Draft {
    /// The turn keeps a draft that has no lock yet from looking abandoned.
    fn new(trees: Dir, _turn: &File) -> Result<Draft> {
        for entry in fs::read_dir(trees.path()).with_path("list", trees.path())?.flatten() {
            let is_abandoned = || File::open(entry.path()).is_ok_and(|draft| draft.try_lock().is_ok());
            if entry.file_name().as_bytes().starts_with(DRAFT.as_bytes()) && is_abandoned() {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let name = format!("{DRAFT}{}", random_hex());
        let lock = trees.make_child(&name, 0o755)?.to_file()?;
        lock.lock().with_path("lock", trees.join(&name))?;
        Ok(Draft { trees, name, _lock: lock })
    }

    fn path(&self) -> PathBuf {
        self.trees.join(&self.name)
    }

    fn root(&self, wish: &CodeWish) -> PathBuf {
        self.path().join(&wish.project)
    }

    pub fn keep(self, pool: &Pool, wish: &CodeWish) -> Result<Tree> {
        // rsync makes no folder for code that has no files.
        fs::create_dir_all(self.root(wish)).with_path("create", self.root(wish))?;
        FrozenTree::seal(&self.root(wish))?;
        let name = format!("{}_{}", Timestamp::now().compact(), &random_hex()[..8]);
        self.trees.rename(&self.name, &self.trees, &name)?;
        if let Some(version) = &wish.version {
            self.trees.replace_unsynced(&format!(".{version}"), name.as_bytes())?;
        }
        hand_out(pool, wish, &self.trees, &name)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.path());
    }
}

/// Until the file is closed.
pub(super) fn take_turn(folder: &Dir) -> Result<File> {
    let turn = File::open(folder.path()).with_path("open", folder.path())?;
    turn.lock().with_path("lock", folder.path()).map(|()| turn)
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
    let name = fs::read_to_string(trees.join(&format!(".{version}"))).ok()?;
    FrozenTree::open(&trees.join(&name)).ok()?.is_intact().then_some(name)
}

fn hand_out(pool: &Pool, wish: &CodeWish, trees: &Dir, name: &str) -> Result<Tree> {
    let (tree, project) =
        (FrozenTree::open(&trees.join(name))?, trees.path().parent().unwrap_or(trees.path()));
    let (pins, state_file) = (pool.my_folder(PINS)?, format!("{}{GIT_STATE}", wish.pin));
    if pins.read(&wish.pin, 256)?.as_deref() != Some(name.as_bytes()) {
        wish.git.as_ref().map_or_else(
            || pins.remove(&state_file),
            |git| pins.replace_unsynced(&state_file, &record::encode(git)),
        )?;
    }
    pins.replace_unsynced(&wish.pin, name.as_bytes())?;
    tree.link_missing(project)?;
    Ok(Tree {
        path: OsText::new(tree.root),
        project: OsText::new(project),
        git: record::read(&pins, &state_file)?,
    })
}
