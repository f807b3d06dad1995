//! Where a job may run, and where its results may lie.

use std::ffi::OsStr;
use std::path::{Component, Path, PathBuf};

use gpudibs_jobs::Workdir;
use gpudibs_pool::OsText;

use crate::failure::{Failure, Result};

pub fn workdir(path: &Path, shared_roots: &[PathBuf]) -> Result<Workdir> {
    let workdir = Workdir::identified(path).map_err(|error| {
        Failure::usage(format!("the workdir is unusable: {error}"))
            .hint("name a folder that exists with --workdir")
    })?;
    if shared_roots.is_empty() {
        return Ok(workdir);
    }
    // A link or a `..` may lead into a root, or out of one.
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    let under_root = |root: &PathBuf| {
        Some(root.join(real.strip_prefix(root.canonicalize().ok()?).ok()?).components().collect::<PathBuf>())
    };
    match shared_roots.iter().find_map(under_root) {
        Some(path) => Ok(Workdir::unidentified(OsText::new(path))),
        None => {
            let roots =
                shared_roots.iter().map(|root| root.display().to_string()).collect::<Vec<_>>().join(" or ");
            Err(Failure::usage(format!(
                "the workdir {} is not on a shared disk, by the pool's shared_roots",
                path.display()
            ))
            .hint(format!("work under {roots}, or name a folder there with --workdir")))
        }
    }
}

pub fn artifact(pattern: &OsStr) -> Result<String> {
    let (text, path) = (pattern.to_string_lossy(), Path::new(pattern));
    if text.is_empty()
        || text.starts_with('~')
        || path.is_absolute()
        || path.components().any(|part| part == Component::ParentDir)
    {
        return Err(Failure::usage(format!("the artifact `{text}` must lie inside the workdir"))
            .hint("give it relative to the workdir, without .."));
    }
    glob::Pattern::new(&text)
        .map_err(|error| Failure::usage(format!("`{text}` is not a pattern: {}", error.msg)))?;
    Ok(text.into())
}
