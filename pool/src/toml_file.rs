//! Reading a settings file: a wrong value is an error with its line, an unknown key a warning.

use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result, text};

/// `known` lists every key with its table, as in `ssh.command`, whether or not `T` reads it. Returns the warnings too.
pub fn parse<T: DeserializeOwned>(source: &str, path: &Path, known: &[&str]) -> Result<(T, Vec<String>)> {
    let fault = |error: toml::de::Error| {
        let line = error.span().map(|span| line_of(source, span));
        Error::Settings { path: path.into(), line, why: error.message().trim().into() }
    };
    let mut warnings = Vec::new();
    let warn = |key: serde_ignored::Path| {
        let key = key.to_string();
        let key = key
            .split('.')
            .filter(|part| *part != "?" && part.parse::<usize>().is_err())
            .collect::<Vec<_>>()
            .join(".");
        if known.contains(&key.as_str()) {
            return;
        }
        let nearest = text::nearest(&key, known.iter().copied()).unwrap_or_default();
        // A key in the wrong table is a likelier mistake than a misspelt one.
        let leaf = |key: &str| key.rsplit('.').next().map(str::to_owned);
        let nearest = known.iter().copied().find(|other| leaf(other) == leaf(&key)).unwrap_or(nearest);
        warnings.push(format!("{}: unknown key `{key}`; did you mean `{nearest}`?", path.display()));
    };
    let value =
        serde_ignored::deserialize(toml::Deserializer::parse(source).map_err(fault)?, warn).map_err(fault)?;
    Ok((value, warnings))
}

pub(crate) fn line_of(source: &str, span: Range<usize>) -> usize {
    source.as_bytes()[..span.start].iter().filter(|&&byte| byte == b'\n').count() + 1
}
