//! Putting `gpudibs-remote` into the pool, where every host finds it.

use std::path::PathBuf;

use gpudibs_pool::{Pool, WithPath, digest};

use crate::failure::{Failure, Result};

const PROGRAM: &str = "gpudibs-remote";

/// A helper is named by its content and never overwritten, since replacing a program from another
/// machine kills those who run it.
pub fn install(pool: &Pool) -> Result<PathBuf> {
    let beside_me =
        std::env::current_exe().ok().map(|me| me.with_file_name(PROGRAM)).filter(|path| path.exists());
    let source = beside_me.or_else(|| which::which(PROGRAM).ok()).ok_or_else(|| {
        Failure::failed(format!("{PROGRAM} is neither beside gpudibs nor on the PATH"))
            .hint("install both programs, as `cargo install --path .` does")
    })?;
    let program = std::fs::read(&source).with_path("read", &source)?;
    let (folder, name) = (pool.my_folder("bin")?, format!("{PROGRAM}-{}", digest(&program)));
    if !folder.has(&name)? {
        folder.publish_once(&name, &program, 0o755)?;
    }
    Ok(folder.join(&name))
}
