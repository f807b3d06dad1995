//! What each kind of value in `pool.toml` must be.

use std::path::PathBuf;
use std::time::Duration;

use gpudibs_policy::InvalidValue;
use serde::{Deserialize, Deserializer, de};

use crate::{Result, duration, hosts};

pub const MOST_SHARERS: u32 = 64;
use crate::record::FORMAT_VERSION;

/// Checks a value while it is being read, so that the error knows its line.
pub fn checked<'de, D: Deserializer<'de>, Raw: Deserialize<'de>, T>(
    input: D,
    check: impl FnOnce(Raw) -> Result<T, InvalidValue>,
) -> Result<T, D::Error> {
    check(Raw::deserialize(input)?).map_err(de::Error::custom)
}

/// A bare number gets the same advice as it does in quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a length of time in quotes, such as \"10s\"")]
enum Length {
    Text(String),
    Number(u64),
}

impl Length {
    fn text(self) -> String {
        match self {
            Length::Text(text) => text,
            Length::Number(number) => number.to_string(),
        }
    }
}

pub fn length<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    checked(input, |length: Length| duration::parse(&length.text()))
}

pub fn limit<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    checked(input, |length: Length| duration::parse_positive(&length.text()))
}

pub fn some_limit<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    limit(input).map(Some)
}

pub fn at_least_one<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    checked(input, |number: u32| {
        if number > 0 {
            Ok(Some(number))
        } else {
            Err("it must be at least 1; leave it out for no limit".into())
        }
    })
}

pub fn sharers<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    checked(input, |number: u32| match number {
        1..=MOST_SHARERS => Ok(Some(number)),
        _ => Err(format!("it must be from 1 to {}", MOST_SHARERS).into()),
    })
}

pub fn fraction<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    checked(input, |number: f64| match number {
        0.0..=1.0 => Ok(number),
        _ => Err(format!("{number} is not from 0 to 1").into()),
    })
}

pub fn version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    checked(input, |version: u64| match version {
        FORMAT_VERSION => Ok(()),
        _ => Err(format!("this release of gpudibs reads version {FORMAT_VERSION}, not {version}").into()),
    })
}

pub fn program<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |words: Vec<String>| match words.first() {
        Some(program) if !program.is_empty() => Ok(words),
        _ => Err("the command must name a program, as in [\"ssh\"]".into()),
    })
}

pub fn absolute_paths<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    checked(input, |paths: Vec<PathBuf>| match paths.iter().find(|path| path.is_relative()) {
        Some(path) => Err(format!("`{}` must start with /", path.display()).into()),
        None => Ok(paths),
    })
}

pub fn gigabytes<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    checked(input, |gb: f64| gpudibs_policy::megabytes_in(gb).map(Some))
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a size in quotes, such as \"32G\"")]
enum Size {
    Text(String),
    Number(u64),
}

pub fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    checked(input, |size: Size| match size {
        Size::Text(text) => gpudibs_policy::parse_size(&text).map(Some),
        Size::Number(number) => gpudibs_policy::parse_size(&number.to_string()).map(Some),
    })
}

pub fn percentage<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    checked(input, |percent: i64| match percent {
        0..=100 => Ok(Some(percent as u64)),
        _ => Err(format!("{percent} is not a percentage from 0 to 100").into()),
    })
}

pub fn host_names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |pattern: String| hosts::expand(pattern.trim()))
}

pub fn destination<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    checked(input, |name: String| hosts::check_name(name.trim()).map(|()| Some(name.trim().into())))
}

pub fn remote_folder<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    checked(input, |typed: String| match typed.trim().trim_end_matches('/') {
        path if path.contains(char::is_control) => Err("a path cannot have a control character in it".into()),
        path if path.starts_with('/') || path.starts_with("~/") => Ok(Some(path.into())),
        _ => Err(format!("`{typed}` must name a folder, starting with / or ~/").into()),
    })
}
