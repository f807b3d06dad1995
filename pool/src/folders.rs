//! Listing, copying and removing the user's own files: code and results, as against a pool's records.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use walkdir::WalkDir;

use crate::{DRAFT_PREFIX, Result, WithPath, draft_name, fault};

/// A file under some folder.
pub struct Listed {
    /// Relative to that folder.
    pub name: PathBuf,
    pub about: Metadata,
}

/// The regular files under a folder, at any depth. A folder that does not exist has none. `enters` is given the
/// path of each subfolder.
pub fn files_under(folder: &Path, enters: impl Fn(&Path) -> bool) -> Result<Vec<Listed>> {
    list(folder, enters, |_| None)
}

/// As [`files_under`], with each link to one of those files, such as a trainer's `last.ckpt`.
pub fn files_and_inner_links(folder: &Path) -> Result<Vec<Listed>> {
    let real = folder.canonicalize().unwrap_or_else(|_| folder.into());
    list(
        folder,
        |_| true,
        |link| link.canonicalize().ok().filter(|to| to.starts_with(&real))?.metadata().ok(),
    )
}

fn list(
    folder: &Path,
    enters: impl Fn(&Path) -> bool,
    follow: impl Fn(&Path) -> Option<Metadata>,
) -> Result<Vec<Listed>> {
    let walk = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
    let mut files = Vec::new();
    for entry in walk.filter_entry(|entry| !entry.file_type().is_dir() || enters(entry.path())) {
        let (path, about) = match entry.and_then(|entry| Ok((entry.path().to_owned(), entry.metadata()?))) {
            Ok(found) => found,
            Err(error) if error.io_error().is_some_and(|error| error.kind() == io::ErrorKind::NotFound) => {
                continue;
            }
            Err(error) => return Err(error).with_path("list", folder),
        };
        let about = if about.is_symlink() { follow(&path) } else { Some(about) };
        if let Some(about) = about.filter(|about| about.is_file() && !is_temporary(&path)) {
            files.push(Listed { name: path.strip_prefix(folder).unwrap_or(&path).into(), about });
        }
    }
    Ok(files)
}

/// What [`copy_file`] or an NFS client has not finished with.
fn is_temporary(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(DRAFT_PREFIX.as_bytes()) || name.starts_with(b".nfs")
}

/// Whether one file is a copy of the other, as [`copy_file`] and rsync make them.
pub fn are_copies(a: &Metadata, b: &Metadata) -> bool {
    a.len() == b.len() && a.modified().ok() == b.modified().ok()
}

/// What to make of a file that changes while it is copied.
#[derive(Clone, Copy, PartialEq)]
pub enum IfChanging {
    Fail,
    /// For a log, which only grows.
    Accept,
}

/// Copies a file with its mode and its time, and leaves either the whole copy or what was there before.
pub fn copy_file(source: &File, to: &Path, if_changing: IfChanging) -> Result<()> {
    let draft = to.with_file_name(draft_name());
    let copy = || {
        let before = source.metadata()?;
        to.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        io::copy(&mut &*source, &mut file)?;
        if if_changing == IfChanging::Fail && !are_copies(&before, &source.metadata()?) {
            return Err(io::Error::other("its source changed while it was copied"));
        }
        file.set_permissions(Permissions::from_mode(before.mode() & 0o777))?;
        file.set_modified(before.modified()?)?;
        file.sync_all()?;
        fs::rename(&draft, to)
    };
    // A draft that cannot be removed either is hidden, and goes with its folder.
    copy().inspect_err(|_| drop(fs::remove_file(&draft))).with_path("write", to)?;
    fault::point("copy", to);
    Ok(())
}

/// Removes a folder with all that is in it, read-only folders included. One that is gone already is no error.
pub fn remove_tree(folder: &Path) -> Result<()> {
    let removed = fs::remove_dir_all(folder).or_else(|error| match error.kind() {
        io::ErrorKind::NotFound => Ok(()),
        io::ErrorKind::PermissionDenied => make_writable(folder).and_then(|()| fs::remove_dir_all(folder)),
        _ => Err(error),
    });
    removed.with_path("remove", folder)
}

fn make_writable(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o700))?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            make_writable(&entry.path())?;
        }
    }
    Ok(())
}

/// Whether joining the name to a folder gives a path inside that folder.
pub fn stays_inside(name: &Path) -> bool {
    name.file_name().is_some() && name.components().all(|part| matches!(part, Component::Normal(_)))
}

/// Opens each folder on the way to a path. An NFS client otherwise remembers for a minute that a name was
/// missing, or led elsewhere.
pub fn refresh_parents(path: &Path) {
    let parents: Vec<&Path> = path.ancestors().skip(1).collect();
    parents.into_iter().rev().for_each(|parent| drop(crate::Dir::open(parent)));
}

pub fn free_bytes(path: &Path) -> Option<u64> {
    // A file system that does not know its size reports no blocks at all.
    let disk = nix::sys::statvfs::statvfs(path).ok().filter(|disk| disk.blocks() > 0)?;
    Some(disk.blocks_available().saturating_mul(disk.fragment_size()))
}
