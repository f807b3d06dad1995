//! Arguments and paths in JSON, byte for byte.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

/// A JSON string if it is UTF-8, and `{"base64": "…"}` if not.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Json", try_from = "Json")]
pub struct OsText(pub OsString);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Json {
    Text(String),
    Bytes { base64: String },
}

impl OsText {
    pub fn new(text: impl AsRef<OsStr>) -> Self {
        OsText(text.as_ref().to_owned())
    }

    pub fn of_bytes(bytes: &[u8]) -> Self {
        OsText::new(OsStr::from_bytes(bytes))
    }

    pub fn as_path(&self) -> &Path {
        Path::new(&self.0)
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl fmt::Display for OsText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

impl From<OsText> for Json {
    fn from(text: OsText) -> Json {
        match text.0.into_string() {
            Ok(text) => Json::Text(text),
            Err(bytes) => Json::Bytes { base64: BASE64_STANDARD.encode(bytes.as_bytes()) },
        }
    }
}

impl TryFrom<Json> for OsText {
    type Error = base64::DecodeError;

    fn try_from(json: Json) -> Result<Self, Self::Error> {
        Ok(OsText(match json {
            Json::Text(text) => text.into(),
            Json::Bytes { base64 } => OsString::from_vec(BASE64_STANDARD.decode(base64)?),
        }))
    }
}
