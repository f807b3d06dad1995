//! The kinds of hardware that a job's programs are built for: a GPU's vendor and age, and a host's processor type.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::InvalidValue;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
}

/// A processor type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Arch {
    X86_64,
    Aarch64,
    #[serde(other)]
    Other,
}

impl Arch {
    /// The one that this program is built for.
    pub fn own() -> Arch {
        std::env::consts::ARCH.parse().unwrap_or(Arch::Other)
    }
}

/// What `--vendor` or `--arch` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wanted<T> {
    Any,
    #[serde(untagged)]
    Only(T),
}

/// A compute capability or a CUDA release, such as 8.6 or 12.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl FromStr for Vendor {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Vendor, InvalidValue> {
        match text.trim().to_lowercase().as_str() {
            "nvidia" => Ok(Vendor::Nvidia),
            "amd" => Ok(Vendor::Amd),
            _ => Err("give nvidia, amd or any".into()),
        }
    }
}

impl FromStr for Arch {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Arch, InvalidValue> {
        match text.trim().to_lowercase().as_str() {
            "x86_64" | "x86-64" | "x86" | "amd64" => Ok(Arch::X86_64),
            "aarch64" | "arm64" | "arm" => Ok(Arch::Aarch64),
            _ => Err("give x86_64, aarch64 or any".into()),
        }
    }
}

impl<T: FromStr> FromStr for Wanted<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Wanted<T>, T::Err> {
        if text.trim().eq_ignore_ascii_case("any") { Ok(Wanted::Any) } else { text.parse().map(Wanted::Only) }
    }
}

impl FromStr for Version {
    type Err = InvalidValue;

    /// A third number, as in CUDA 12.4.1, is passed over. `86` for 8.6 is refused, since no card would ever be that new.
    fn from_str(text: &str) -> Result<Version, InvalidValue> {
        let numbers: Result<Vec<u32>, _> = text.trim().split('.').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[major @ ..30]) => Ok(Version { major, minor: 0 }),
            Ok(&[major, minor] | &[major, minor, _]) => Ok(Version { major, minor }),
            _ => Err("give a version with its dot, such as 8.0 or 12.4".into()),
        }
    }
}

impl TryFrom<String> for Version {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Version, InvalidValue> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> String {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Vendor::Nvidia => "nvidia",
            Vendor::Amd => "amd",
        })
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Arch::X86_64 => "x86_64",
            Arch::Aarch64 => "aarch64",
            Arch::Other => "other",
        })
    }
}

impl<T: fmt::Display> fmt::Display for Wanted<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Wanted::Any => f.write_str("any"),
            Wanted::Only(one) => one.fmt(f),
        }
    }
}
