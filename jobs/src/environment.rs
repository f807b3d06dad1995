//! A job's environment. Its values may be secret, so they are kept in one private file only.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpudibs_pool::variables;

pub type Environment = BTreeMap<OsString, OsString>;

/// Above the most that Linux passes to a program.
pub(crate) const CAP: u64 = 16 << 20;

/// What gpudibs sets for a job, whatever the submitter had.
pub const SET_BY_GPUDIBS: [&str; 15] = [
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    variables::JOB_ID,
    variables::JOB_DIR,
    variables::OUTPUT,
    variables::HOST,
    variables::GPU_COUNT,
    variables::ATTEMPT,
    variables::SUPERVISED,
    variables::JOB_NAME,
    variables::STATUS,
    variables::EXIT_CODE,
    variables::REASON,
    variables::ON_END,
    variables::BATCH,
];

/// What describes one machine, login or terminal, and would be wrong in a job elsewhere.
const BOUND: [&str; 24] = [
    "_",
    "BASHOPTS",
    "COLUMNS",
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "GPG_TTY",
    "HOST",
    "HOSTNAME",
    "KRB5CCNAME",
    "LINES",
    "NVIDIA_VISIBLE_DEVICES",
    "OLDPWD",
    "PWD",
    "REMOTEHOST",
    "SESSION_MANAGER",
    "SHELLOPTS",
    "SHLVL",
    "STY",
    "WAYLAND_DISPLAY",
    "WINDOW",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_SEAT",
    "XDG_VTNR",
];
const BOUND_PREFIXES: [&str; 6] =
    ["SSH_", "TMUX", "VSCODE_", "XDG_SESSION_", "CUDA_MPS_", variables::PARAMETER_PREFIX];

/// This process's environment, less what is bound to this machine or login.
pub fn portable() -> Environment {
    let is_bound = |name: &str| {
        BOUND.contains(&name)
            || SET_BY_GPUDIBS.contains(&name)
            || BOUND_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    };
    std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_bound)).collect()
}

/// `NAME=VALUE` entries, each ended by a NUL byte, as in `/proc/PID/environ`.
pub(crate) fn encode(environment: &Environment) -> Vec<u8> {
    environment
        .iter()
        .flat_map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat())
        .collect()
}

pub(crate) fn decode(bytes: &[u8]) -> Environment {
    bytes.split(|&byte| byte == 0).filter_map(|entry| split(OsStr::from_bytes(entry))).collect()
}

/// The two sides of `NAME=VALUE`.
pub fn split(entry: &OsStr) -> Option<(OsString, OsString)> {
    let bytes = entry.as_bytes();
    let at = bytes.iter().position(|&byte| byte == b'=')?;
    Some((OsStr::from_bytes(&bytes[..at]).into(), OsStr::from_bytes(&bytes[at + 1..]).into()))
}
