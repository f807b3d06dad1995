//! Which projects' files the user trusts. A cloned repository can hold anything.
//!
//! The record is a copy of the file as it was trusted, so any change to the file ends the trust.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use gpudibs_jobs::Attempt;
use gpudibs_pool::{Dir, WithPath, digest, variables};
use schemars::JsonSchema;
use serde::Serialize;

use super::file::{DefaultsFile, PROJECT_FILE};
use crate::failure::{Failure, Result};
use crate::option_file::{Setting, key_of};
use crate::paths::{absolute, state_folder};

/// The options that run no text, pass no variable and send no code elsewhere. A host may do the last, if it lacks the
/// shared disk.
const HARMLESS: &[&str] = &[
    "name",
    "require",
    "time",
    "idle-timeout",
    "grace",
    "signal",
    "snapshot",
    "artifact",
    "hold",
    "at",
    "priority",
    "after-ok",
    "after-any",
    "retries",
    "resumes",
    "gpus",
    "exclude-host",
    "gpu-model",
    "vendor",
    "arch",
    "min-compute",
    "min-cuda",
    "gpu-ids",
    "min-free-mem-gb",
    "share",
    "max-util",
    "allow-proc",
    "strategy",
    "cpus",
    "mem",
    "preemptible",
    "no-preemptible",
    "partition",
    "qos",
    "account",
    "nodes",
    "total-gpus",
    "batch",
    "max-running",
    "clean-env",
];

pub fn needs_trust(option: &str, setting: &Setting) -> bool {
    !setting.is_off() && !HARMLESS.contains(&option)
}

#[derive(Serialize, JsonSchema)]
pub struct TrustReport {
    pub path: String,
    pub trusted: bool,
    /// The lines of the file that apply only while it is trusted.
    pub keys: Vec<TrustedKey>,
}

#[derive(Serialize, JsonSchema)]
pub struct TrustedKey {
    pub line: usize,
    pub key: String,
    pub values: Vec<String>,
}

/// Trusts a project's file as it is now, or for false no longer does. `place` is the file, or a folder that it serves.
pub fn set_trust(place: &Path, is_trusted: bool) -> Result<TrustReport> {
    let place = absolute(place)?;
    let path = if place.is_file() { Some(place.clone()) } else { DefaultsFile::find(&place) };
    let file = path.as_deref().map(DefaultsFile::of_project).transpose()?.flatten().ok_or_else(|| {
        Failure::usage(format!("there is no {PROJECT_FILE} with defaults for {}", place.display()))
            .hint("it lies in the workdir, or above that within its checkout")
    })?;
    let (folder, name, content) =
        record_of(&file).ok_or_else(|| Failure::failed("there is no home folder"))?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder).with_path("create", &folder)?;
    let folder = Dir::open(&folder)?;
    if is_trusted { folder.replace_synced_with_mode(&name, &content, 0o600) } else { folder.remove(&name) }?;

    let settings = file.profiles.values().chain([&file.defaults]).flatten();
    let mut keys = Vec::from_iter(settings.filter(|(option, setting)| needs_trust(option, setting)).map(
        |(option, setting)| TrustedKey {
            line: setting.line,
            key: key_of(option),
            values: setting.values.clone(),
        },
    ));
    keys.sort_by_key(|key| key.line);
    Ok(TrustReport { path: file.path.display().to_string(), trusted: is_trusted, keys })
}

pub fn is_trusted(file: &DefaultsFile) -> bool {
    record_of(file)
        .is_some_and(|(folder, name, content)| fs::read(folder.join(name)).is_ok_and(|kept| kept == content))
}

/// The folder, the name and the content of the record that would say that the file is trusted.
fn record_of(file: &DefaultsFile) -> Option<(PathBuf, String, Vec<u8>)> {
    let folder = file.path.parent()?.canonicalize().ok()?;
    let place = original_of(&folder).unwrap_or(folder).into_os_string().into_encoded_bytes();
    Some((state_folder()?.join("trusted.d"), digest(&place), [&place[..], file.source.as_bytes()].join(&0)))
}

/// For a job that submits jobs from its snapshot: the folder of which this one is the copy.
fn original_of(folder: &Path) -> Option<PathBuf> {
    let snapshot = Attempt::at(&variables::path(variables::JOB_DIR)?).ok()?.spec().ok()?.snapshot?;
    let inside = folder.strip_prefix(snapshot.copy.as_path().canonicalize().ok()?).ok()?;
    snapshot.original.as_path().join(inside).canonicalize().ok()
}
