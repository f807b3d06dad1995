//! Where the helper keeps its things on a host without the shared disk.

use std::path::PathBuf;

use gpudibs_pool::{Pool, Result, WithPath, variables};
use gpudibs_process::programs;

/// Opens the small pool in the account's folder. That folder is found from this program, which lies in its `bin/`.
pub fn open_pool(name: &str, pool_toml: &str) -> Result<Pool> {
    let program = programs::helper().with_path("find", "the helper")?;
    Pool::open_unshared(program.ancestors().nth(2).unwrap_or(&program), name, pool_toml)
}

/// `~/` is this account's home.
pub fn expand(path: &std::path::Path) -> PathBuf {
    let in_home = || Some(variables::path("HOME")?.join(path.strip_prefix("~").ok()?));
    in_home().unwrap_or_else(|| path.into())
}
