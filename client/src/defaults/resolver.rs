//! Giving a request its defaults.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use gpudibs_pool::text;
use schemars::JsonSchema;
use serde::Serialize;

use super::file::{DefaultsFile, Owner};
use super::layers::{Choice, Layer, Purpose, choose};
use super::script;
use super::trust::{is_trusted, needs_trust};
use crate::backend::Feature;
use crate::client::Client;
use crate::failure::{Cause, Failure, Result};
use crate::option_file::key_of;
use crate::paths::absolute;
use crate::request::{JobRequest, OPTIONS};

/// Where one option's value came from.
#[derive(Serialize, JsonSchema)]
pub struct OptionOrigin {
    /// Its key in a file, such as `gpu_model`.
    pub option: String,
    /// Of variables, only the names. A flag has none.
    pub values: Vec<String>,
    /// `the command line`, or a file and its line.
    pub from: String,
    /// False for a default that has no meaning in this pool.
    pub applies: bool,
    #[serde(skip)]
    pub is_typed: bool,
}

/// Reads each file once, for any number of requests.
pub struct Defaults<'a> {
    client: &'a Client,
    of_user: Option<Option<DefaultsFile>>,
    /// By workdir.
    of_projects: HashMap<PathBuf, Option<DefaultsFile>>,
}

impl<'a> Defaults<'a> {
    pub fn new(client: &'a Client) -> Defaults<'a> {
        Defaults { client, of_user: None, of_projects: HashMap::new() }
    }

    /// Adds the defaults to the request, and returns where each of its values came from.
    pub fn apply(&mut self, request: &mut JobRequest, purpose: Purpose) -> Result<Vec<OptionOrigin>> {
        let client = self.client;
        let script = request.script.clone();
        let of_script = script.as_deref().map(|path| script::read(client, path, request)).transpose()?;
        let files = if request.defaults.are_ignored { Vec::new() } else { self.files_for(request)? };
        let mut layers = layers_of(&files, request.defaults.profile.as_deref())?;
        if let Some((path, settings)) = script.as_deref().zip(of_script.as_ref()) {
            layers.insert(0, Layer { label: path.display().to_string(), settings, is_trusted: true });
        }
        let choices = choose(request, purpose, &layers);
        let applies = |choice: &&Choice| {
            Feature::of_option(choice.option).is_none_or(|feature| client.backend.require(feature).is_ok())
        };
        check_trust(client, &files, choices.iter().filter(applies))?;

        let given_variables = std::mem::take(&mut request.environment.env);
        let given_to_slurm = std::mem::take(&mut request.resources.sbatch_option);
        // Of two values for one variable or one option of sbatch, the later wins.
        for choice in choices.iter().rev().filter(applies) {
            let located = |why| Failure::usage(format!("{}: {why}", choice.origin()));
            choice.setting.apply(choice.option, request).map_err(located)?;
        }
        request.environment.env.extend(given_variables);
        request.resources.sbatch_option.extend(given_to_slurm);
        if let Some(path) = &script {
            script::add_fallbacks(client, path, request);
            script::check_variables(client, path, request)?;
        }

        let is_option =
            |(name, _): &(&String, _)| OPTIONS.iter().any(|(option, _)| option == name && *option != "cmd");
        let given = request.defaults.given.iter().filter(is_option);
        let given = given.map(|(option, values)| OptionOrigin::new(option, values, None, true));
        let added = choices
            .iter()
            .map(|it| OptionOrigin::new(it.option, &it.setting.values, Some(it.origin()), applies(&it)));
        Ok(given.chain(added).collect())
    }

    /// The project's file first.
    fn files_for(&mut self, request: &JobRequest) -> Result<Vec<&DefaultsFile>> {
        let workdir = absolute(request.workdir.as_deref().map_or(Path::new("."), Path::new))?;
        if self.of_user.is_none() {
            self.of_user = Some(DefaultsFile::of_user(&*self.client.observer)?);
        }
        if !self.of_projects.contains_key(&workdir) {
            let file = DefaultsFile::find(&workdir).as_deref().map_or(Ok(None), DefaultsFile::of_project)?;
            self.of_projects.insert(workdir.clone(), file);
        }
        Ok(self.of_projects[&workdir].iter().chain(self.of_user.iter().flatten()).collect())
    }
}

fn layers_of<'a>(files: &[&'a DefaultsFile], profile: Option<&str>) -> Result<Vec<Layer<'a>>> {
    let layer = |file: &DefaultsFile, label: String, settings| Layer {
        label,
        settings,
        is_trusted: file.owner == Owner::User || is_trusted(file),
    };
    let of_profile = |file: &&'a DefaultsFile| {
        let label = format!("profile {} in {}", profile?, file.path.display());
        Some(layer(file, label, file.profiles.get(profile?)?))
    };
    let mut layers = Vec::from_iter(files.iter().filter_map(of_profile));
    if let Some(name) = profile.filter(|_| layers.is_empty()) {
        let known =
            BTreeSet::from_iter(files.iter().flat_map(|file| file.profiles.keys()).map(String::as_str));
        let known = Vec::from_iter(known);
        return Err(Failure::usage(format!("there is no profile `{name}`")).hint(match known.is_empty() {
            true => format!("write [profiles.{name}] in gpudibs.toml, or in your config.toml"),
            false => format!("there are {}", known.join(", ")),
        }));
    }
    layers.extend(files.iter().map(|file| layer(file, file.path.display().to_string(), &file.defaults)));
    Ok(layers)
}

/// A job that ran without its project's environment would give wrong results, so it is refused instead.
fn check_trust<'a>(
    client: &Client,
    files: &[&DefaultsFile],
    choices: impl Iterator<Item = &'a Choice<'a>>,
) -> Result<()> {
    let may_send_code = client.pool.settings.unshared_hosts().next().is_some();
    let is_blocked = |choice: &&Choice| {
        !choice.layer.is_trusted
            && needs_trust(choice.option, choice.setting)
            && (choice.option != "host" || may_send_code)
    };
    let keys = Vec::from_iter(choices.filter(is_blocked).map(|choice| key_of(choice.option)));
    let Some(file) = files.first().filter(|_| !keys.is_empty()) else { return Ok(()) };
    let path = String::from_utf8_lossy(&text::quote(&file.path)).into_owned();
    Err(Failure::usage(format!("{path} sets {}, and you have not trusted it as it is now", keys.join(", ")))
        .hint(format!("read it, and run `gpudibs trust {path}`; or go without it, by --no-defaults")))
}

impl Choice<'_> {
    fn origin(&self) -> String {
        format!("{}, line {}", self.layer.label, self.setting.line)
    }
}

impl OptionOrigin {
    /// If the job can never fit, names the values that might be why and that the user has not typed.
    pub fn add_to(origins: &[OptionOrigin], mut failure: Failure) -> Failure {
        const NARROWING: [&str; 10] = [
            "host",
            "gpu-model",
            "vendor",
            "arch",
            "min-compute",
            "min-cuda",
            "gpu-ids",
            "min-free-mem-gb",
            "cpus",
            "mem",
        ];
        for option in NARROWING.into_iter().filter(|_| failure.cause == Some(Cause::NeverFits)) {
            let inherited =
                origins.iter().filter(|origin| origin.option == key_of(option) && !origin.is_typed);
            failure.details.extend(inherited.map(|OptionOrigin { option: key, values, from, .. }| {
                format!("{key} = {} is from {from}; --no-{option} leaves it out", values.join(", "))
            }));
        }
        failure
    }

    /// `line` is a file with its line, or `None` for a value that was typed.
    fn new(option: &str, values: &[String], line: Option<String>, applies: bool) -> OptionOrigin {
        let shown = |value: &String| match option {
            "env" => value.split('=').next().unwrap_or_default().to_owned(),
            _ => value.clone(),
        };
        let values = values.iter().map(shown).filter(|value| !value.is_empty()).collect();
        let (is_typed, from) = (line.is_none(), line.unwrap_or("the command line".into()));
        OptionOrigin { option: key_of(option), values, from, applies, is_typed }
    }
}
