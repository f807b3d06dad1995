//! `~/.config/gpudibs/config.toml`: one user's own settings.

use std::fs;
use std::path::{Path, PathBuf};

use gpudibs_pool::{Error, WithPath, text, toml_file, variables};
use serde::Deserialize;

use crate::events::{Event, Observer};
use crate::failure::{Failure, Result};
use crate::option_file::key_of;
use crate::paths::{expand_home, in_home};
use crate::request::OPTIONS;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct UserSettings {
    pub pool: Option<PathBuf>,
    /// The file's text, which also has the user's [defaults](crate::defaults).
    #[serde(skip)]
    pub(crate) source: String,
}

impl UserSettings {
    pub fn path() -> Option<PathBuf> {
        Some(variables::path("XDG_CONFIG_HOME").or_else(|| in_home(".config"))?.join("gpudibs/config.toml"))
    }

    pub fn load(observer: &dyn Observer) -> Result<UserSettings> {
        let Some(path) = Self::path().filter(|path| path.exists()) else {
            return Ok(UserSettings::default());
        };
        let source = text::read(&path).map_err(Failure::as_usage)?;
        let keys =
            Vec::from_iter(OPTIONS.iter().flat_map(|(option, _)| [key_of(option), option.replace('-', "_")]));
        let known = Vec::from_iter(keys.iter().map(String::as_str).chain(["pool", "defaults", "profiles"]));
        let (mut settings, warnings): (UserSettings, _) = toml_file::parse(&source, &path, &known)?;
        warnings.iter().for_each(|warning| observer.report(Event::Warning(warning)));
        settings.pool = settings.pool.map(|pool| expand_home(&pool));
        if let Some(pool) = settings.pool.as_ref().filter(|pool| pool.is_relative()) {
            Err(Error::Settings {
                path,
                line: None,
                why: format!("the pool `{}` must start with / or ~/", pool.display()),
            })?;
        }
        Ok(UserSettings { source, ..settings })
    }

    /// Puts `pool` at the top of a file that has none, and returns the file.
    pub fn remember_pool(pool: &Path) -> Result<PathBuf> {
        let path = Self::path().ok_or_else(|| Failure::failed("there is no home folder"))?;
        let rest = if path.exists() { text::read(&path)? } else { String::new() };
        let line = format!("pool = {}\n", toml::Value::from(pool.to_string_lossy().as_ref()));
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&path, line + &rest))
            .with_path("write", &path)?;
        Ok(path)
    }
}
