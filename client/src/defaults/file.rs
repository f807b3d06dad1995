//! A file of defaults: a project's `gpudibs.toml`, or the user's `config.toml`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use gpudibs_jobs::git;
use gpudibs_pool::text;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::events::Observer;
use crate::failure::{Cause, Failure, Result};
use crate::faults::Faults;
use crate::option_file::{Reader, Settings, option_of, refusal_as_default, request_of, scalar};
use crate::request::OPTIONS;
use crate::user_settings::UserSettings;

pub const PROJECT_FILE: &str = "gpudibs.toml";
/// The options whose values are paths. In a project's file they start from its folder.
const PATHS: [&str; 6] = ["workdir", "venv", "venv-activate", "table", "require", "sbatch-template"];

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Project,
    User,
}

pub struct DefaultsFile {
    pub path: PathBuf,
    pub owner: Owner,
    pub source: String,
    pub defaults: Settings,
    pub profiles: BTreeMap<String, Settings>,
}

impl DefaultsFile {
    /// The nearest file in this folder or above it, within its checkout.
    pub fn find(folder: &Path) -> Option<PathBuf> {
        // What stands before a `..` is not above the folder.
        let resolved = folder.iter().any(|name| name == "..").then(|| folder.canonicalize().ok()).flatten();
        let folder = resolved.as_deref().unwrap_or(folder);
        let top = git::checkout_around(folder).unwrap_or(folder);
        let folders = folder.ancestors().take_while(|folder| folder.starts_with(top));
        folders.map(|folder| folder.join(PROJECT_FILE)).find(|path| path.is_file())
    }

    /// `None` if it is a job file that happens to have the name.
    pub fn of_project(path: &Path) -> Result<Option<DefaultsFile>> {
        DefaultsFile::parse(path, Owner::Project, text::read_exactly(path).map_err(Failure::as_usage)?)
    }

    pub fn of_user(observer: &dyn Observer) -> Result<Option<DefaultsFile>> {
        let Some(path) = UserSettings::path() else { return Ok(None) };
        DefaultsFile::parse(&path, Owner::User, UserSettings::load(observer)?.source)
    }

    fn parse(path: &Path, owner: Owner, source: String) -> Result<Option<DefaultsFile>> {
        let (label, mut faults) = (path.display().to_string(), Faults::default());
        let mut reader = Reader::new(&source, &label, &mut faults);
        let document = reader.parse(&source).map_err(|failure| failure.caused_by(Cause::BadSettings))?;
        if owner == Owner::Project && document.contains_key("jobs") {
            return Ok(None);
        }
        let (mut defaults, mut profiles) = (Settings::new(), BTreeMap::new());
        for (key, value) in &document {
            let is_option = |key: &str| OPTIONS.iter().any(|(option, _)| *option == option_of(key));
            match (key.get_ref().as_ref(), value.get_ref()) {
                ("version", version) if scalar(version).as_deref() == Some("1") => {}
                ("defaults", DeValue::Table(table)) => reader.add_defaults(&mut defaults, table),
                ("profiles", DeValue::Table(tables)) => profiles = reader.profiles(tables),
                // The user's file has keys that are no defaults, and whoever loads it has warned of unknown ones.
                (name, _) if owner == Owner::User && !is_option(name) => {}
                (_, value) => reader.add_default(&mut defaults, key, value),
            }
        }
        for settings in profiles.values_mut().chain([&mut defaults]) {
            if let Err(why) = request_of(settings) {
                faults.add(Some(&label), Failure::usage(why));
            }
            if let Some(folder) = path.parent().filter(|_| owner == Owner::Project) {
                start_paths_from(folder, settings);
            }
        }
        faults.into_result().map_err(|failure| failure.caused_by(Cause::BadSettings))?;
        drop(document);
        Ok(Some(DefaultsFile { path: path.into(), owner, source, defaults, profiles }))
    }
}

impl Reader<'_> {
    fn add_default(&mut self, settings: &mut Settings, key: &Spanned<Cow<str>>, value: &DeValue) {
        match refusal_as_default(&option_of(key.get_ref())) {
            Some(why) => self.fault(self.line(key.span().start), why),
            None => self.add(settings, key, value),
        }
    }

    fn add_defaults(&mut self, settings: &mut Settings, table: &DeTable) {
        table.iter().for_each(|(key, value)| self.add_default(settings, key, value.get_ref()));
    }

    fn profiles(&mut self, tables: &DeTable) -> BTreeMap<String, Settings> {
        let mut profiles = BTreeMap::<String, Settings>::new();
        for (name, table) in tables {
            match table.get_ref() {
                DeValue::Table(table) => {
                    self.add_defaults(profiles.entry(name.to_string()).or_default(), table)
                }
                _ => self.fault(self.line(name.span().start), "a profile is a table, as in [profiles.big]"),
            }
        }
        profiles
    }
}

fn start_paths_from(folder: &Path, settings: &mut Settings) {
    for (option, setting) in settings {
        let is_path =
            |value: &str| PATHS.contains(&option.as_str()) || (option == "conda" && value.contains('/'));
        // A value that starts with a sweep's key may turn out to be a whole path.
        for value in
            setting.values.iter_mut().filter(|value| is_path(value) && !value.starts_with(['~', '{']))
        {
            *value = folder.join(&*value).to_string_lossy().into();
        }
    }
}
