//! JSON files that carry a format version. Readers ignore fields that they do not know.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::dir::PUBLIC;
use crate::{Dir, Error, Result};

pub const FORMAT_VERSION: u64 = 1;
/// Room for the longest command line that Linux runs, or for hints on thousands of hosts.
const CAP: u64 = 16 << 20;

/// A record that has a later version when it holds something that an earlier release would get wrong.
pub trait Versioned {
    fn version(&self) -> u64;
}

pub fn encode<T: Serialize>(body: &T) -> Vec<u8> {
    encode_as(FORMAT_VERSION, body)
}

pub fn encode_versioned<T: Serialize + Versioned>(body: &T) -> Vec<u8> {
    encode_as(body.version(), body)
}

fn encode_as<T: Serialize>(version: u64, body: &T) -> Vec<u8> {
    #[derive(Serialize)]
    struct WithVersion<'a, T> {
        version: u64,
        #[serde(flatten)]
        body: &'a T,
    }
    let mut bytes = serde_json::to_vec_pretty(&WithVersion { version, body })
        .expect("records are structs with text keys");
    bytes.push(b'\n');
    bytes
}

pub fn read<T: DeserializeOwned>(dir: &Dir, name: &str) -> Result<Option<T>> {
    decode(dir.read(name, CAP)?, dir, name, |_| FORMAT_VERSION)
}

/// For a record that is never replaced, and removed only with its folder.
pub fn read_final<T: DeserializeOwned>(dir: &Dir, name: &str) -> Result<Option<T>> {
    decode(dir.read_final(name, CAP)?, dir, name, |_| FORMAT_VERSION)
}

pub fn read_versioned<T: DeserializeOwned + Versioned>(dir: &Dir, name: &str) -> Result<Option<T>> {
    decode(dir.read(name, CAP)?, dir, name, T::version)
}

pub fn read_final_versioned<T: DeserializeOwned + Versioned>(dir: &Dir, name: &str) -> Result<Option<T>> {
    decode(dir.read_final(name, CAP)?, dir, name, T::version)
}

/// A record is from a later release if nothing that this release understands of it accounts for its version.
fn decode<T: DeserializeOwned>(
    bytes: Option<Vec<u8>>,
    dir: &Dir,
    name: &str,
    version_of: fn(&T) -> u64,
) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Head {
        version: u64,
    }
    let Some(bytes) = bytes else { return Ok(None) };
    let damaged = |error: serde_json::Error| Error::Damaged { path: dir.join(name), why: error.to_string() };
    // One that begins as `encode` has it need not be parsed twice.
    let is_current = bytes.starts_with(format!("{{\n  \"version\": {FORMAT_VERSION},").as_bytes());
    let version = if is_current {
        FORMAT_VERSION
    } else {
        serde_json::from_slice::<Head>(&bytes).map_err(damaged)?.version
    };
    let body = serde_json::from_slice(&bytes);
    if version > body.as_ref().map_or(FORMAT_VERSION, version_of) {
        return Err(Error::LaterFormat { path: dir.join(name), version });
    }
    body.map(Some).map_err(damaged)
}

/// The fields of a record that mean the same in every version, whichever it has.
pub fn read_lasting<T: DeserializeOwned>(dir: &Dir, name: &str) -> Option<T> {
    serde_json::from_slice(&dir.read(name, CAP).ok()??).ok()
}

/// The texts in a record that cannot be understood, with paths cut into their names. Whatever its
/// format, the names of all that it refers to are among them.
pub fn mentions(dir: &Dir, name: &str) -> Vec<String> {
    let bytes = dir.read(name, CAP).ok().flatten().unwrap_or_default();
    String::from_utf8_lossy(&bytes).split(['"', '/']).map(Into::into).collect()
}

/// Publishes a record unless one exists. Returns the record that is on disk, which may be another's.
pub fn publish_once<T: Clone + Serialize + DeserializeOwned>(dir: &Dir, name: &str, body: &T) -> Result<T> {
    publish_once_with_mode(dir, name, body, PUBLIC)
}

pub fn publish_once_with_mode<T: Clone + Serialize + DeserializeOwned>(
    dir: &Dir,
    name: &str,
    body: &T,
    mode: u32,
) -> Result<T> {
    if dir.publish_once(name, &encode(body), mode)? {
        return Ok(body.clone());
    }
    read(dir, name)?
        .ok_or_else(|| Error::Damaged { path: dir.join(name), why: "it vanished as it was written".into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    struct Sample {
        token: String,
    }

    #[test]
    fn unknown_fields_pass_and_a_later_version_does_not() {
        let temporary = tempfile::tempdir().unwrap();
        let dir = Dir::open(temporary.path()).unwrap();
        dir.replace("now", br#"{"version": 1, "token": "t", "new": [1]}"#).unwrap();
        dir.replace("later", br#"{"version": 2, "token": "t"}"#).unwrap();
        assert_eq!(read(&dir, "now").unwrap(), Some(Sample { token: "t".into() }));
        assert!(matches!(read::<Sample>(&dir, "later"), Err(Error::LaterFormat { version: 2, .. })));
    }
}
