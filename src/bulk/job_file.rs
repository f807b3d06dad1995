//! Job files. Each key is handed to the parser of `submit`'s options, so every option has a key, and
//! means the same in both places.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use clap::{Args as _, FromArgMatches};
use gpudibs_jobs::sweep_values;
use gpudibs_pool::{digest, text};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Draft, Faults, MOST_JOBS, describe, grid, placeholders};
use crate::failure::{Failure, Result};
use crate::launch::Options;
use crate::output;

/// Keys that are spelt otherwise than their options.
const SPELLINGS: [(&str, &str); 4] =
    [("command", "cmd"), ("hosts", "host"), ("exclude_hosts", "exclude-host"), ("artifacts", "artifact")];
/// What a job may change without becoming another: these only say which jobs there are.
const GRID_KEYS: [&str; 3] = ["sweep", "each", "table"];
/// Options that are about the batch, and so belong at the top of the file or under `[defaults]`.
const BATCH_KEYS: [&str; 3] = ["batch", "max-running", "on-batch-end"];
const ACTIVATIONS: [&str; 4] = ["conda", "venv", "venv-activate", "conda-activate"];

pub struct JobFile {
    /// Each after those that it depends on.
    pub drafts: Vec<Draft>,
    /// What the file says about the batch as a whole.
    pub batch: super::BatchOptions,
}

/// One key, as words of a command line.
#[derive(Clone)]
struct Setting {
    line: usize,
    words: Vec<String>,
}

/// By the long name of the option.
type Settings = BTreeMap<String, Setting>;

/// One `[[jobs]]` table.
struct Section {
    name: String,
    origin: Rc<str>,
    options: Rc<Options>,
    fingerprint: String,
    /// Names of other sections, each with its line and whether it must complete.
    after: Vec<(String, usize, bool)>,
}

struct Reader<'a> {
    label: &'a str,
    line_starts: Vec<usize>,
    parser: clap::Command,
    faults: &'a mut Faults,
}

/// Reads as much as it can, and adds what is wrong to `faults`. `label` is what to call the file.
pub fn read(source: &str, label: &str, faults: &mut Faults) -> Result<JobFile> {
    let line_starts = source.match_indices('\n').map(|(at, _)| at + 1).collect();
    let parser =
        Options::augment_args(clap::Command::new("job")).no_binary_name(true).disable_help_flag(true);
    let mut reader = Reader { label, line_starts, parser, faults };
    let document = DeTable::parse(source).map_err(|error| {
        Failure::usage(format!(
            "{}: {}",
            reader.origin(reader.line(error.span().unwrap_or_default().start)),
            error.message()
        ))
    })?;

    let (mut defaults, mut tables) = (Settings::new(), Vec::new());
    for (key, value) in document.get_ref() {
        let line = reader.line(key.span().start);
        match (key.get_ref().as_ref(), value.get_ref()) {
            ("version", version) if scalar(version).as_deref() == Some("1") => {}
            ("version", _) => reader.fault(line, "this release of gpudibs reads version 1".into()),
            ("defaults", DeValue::Table(table)) => {
                table.iter().for_each(|(key, value)| reader.add(&mut defaults, key, value.get_ref()))
            }
            ("jobs", DeValue::Array(jobs)) => tables.extend(jobs.iter()),
            (name, value) if BATCH_KEYS.contains(&name.replace('_', "-").as_str()) => {
                reader.add(&mut defaults, key, value)
            }
            (name, _) => reader.fault(
                line,
                format!("`{name}` does not belong here: a file has a version, [defaults] and [[jobs]]"),
            ),
        }
    }
    let (batch, defaults): (Settings, Settings) =
        defaults.into_iter().partition(|(option, _)| BATCH_KEYS.contains(&option.as_str()));
    let batch = reader.parse(
        &batch
            .into_values()
            .flat_map(|setting| setting.words)
            .chain(["--cmd=true".into()])
            .collect::<Vec<_>>(),
    );
    if tables.is_empty() || tables.len() > MOST_JOBS {
        reader.faults.add(
            Some(label),
            if tables.is_empty() { Failure::usage("it has no [[jobs]]") } else { grid::too_many() },
        );
        tables.clear();
    }
    let sections: Vec<(Option<Section>, Option<String>)> =
        tables.into_iter().map(|table| reader.section(table, &defaults)).collect();
    let broken: Vec<String> = sections
        .iter()
        .filter(|(section, _)| section.is_none())
        .filter_map(|(_, name)| name.clone())
        .collect();
    let sections: Vec<Section> = sections.into_iter().filter_map(|(section, _)| section).collect();
    let drafts = reader.drafts(&sections, &broken);
    Ok(JobFile { drafts, batch: batch.map_err(Failure::usage)?.batch })
}

impl Reader<'_> {
    fn line(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset) + 1
    }

    fn origin(&self, line: usize) -> String {
        format!("{}, line {line}", self.label)
    }

    fn fault(&mut self, line: usize, why: String) {
        self.faults.add(Some(&self.origin(line)), Failure::usage(why));
    }

    fn parse(&mut self, words: &[String]) -> Result<Options, String> {
        let options = self
            .parser
            .try_get_matches_from_mut(words)
            .and_then(|matches| Options::from_arg_matches(&matches));
        options.map_err(|error| {
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
        })
    }

    /// Adds one key, over any default for it. A wrong one is noted and left out.
    fn add(&mut self, settings: &mut Settings, key: &Spanned<std::borrow::Cow<str>>, value: &DeValue) {
        let (line, key) = (self.line(key.span().start), key.get_ref().as_ref());
        let option = SPELLINGS
            .iter()
            .find(|(spelling, _)| *spelling == key)
            .map_or_else(|| key.replace('_', "-"), |(_, option)| (*option).into());
        let mut words = match self.words(key, &option, value) {
            Ok(words) => words,
            Err(why) => return self.fault(line, why),
        };
        let alone: Vec<String> =
            words.iter().cloned().chain((option != "cmd").then(|| "--cmd=true".into())).collect();
        if let Err(why) = self.parse(&alone) {
            return self.fault(line, format!("{key}: {why}"));
        }
        if ACTIVATIONS.contains(&option.as_str()) {
            // A job's own activation replaces the default's, which was set on an earlier line.
            settings.retain(|other, setting| !ACTIVATIONS.contains(&other.as_str()) || setting.line != 0);
        }
        if let Some(defaults) = settings.remove(&option).filter(|_| option == "env") {
            words = [defaults.words, words].concat();
        }
        settings.insert(option, Setting { line, words });
    }

    fn words(&self, key: &str, option: &str, value: &DeValue) -> Result<Vec<String>, String> {
        let names = |argument: &'_ clap::Arg| {
            argument
                .get_long_and_visible_aliases()
                .unwrap_or_default()
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
        };
        let Some(argument) =
            self.parser.get_arguments().find(|argument| names(argument).iter().any(|name| name == option))
        else {
            let spelt = |name: String| {
                SPELLINGS
                    .iter()
                    .find(|(_, option)| *option == name)
                    .map_or_else(|| name.replace('-', "_"), |(spelling, _)| (*spelling).into())
            };
            let known: Vec<String> = self.parser.get_arguments().flat_map(names).map(spelt).collect();
            return Err(format!(
                "unknown key `{key}`; did you mean `{}`?",
                text::nearest(key, known.iter().map(String::as_str)).unwrap_or_default()
            ));
        };
        let wrong = || format!("{key} cannot have this kind of value");
        let scalars = |value: &DeValue| match value {
            DeValue::Array(items) => {
                items.iter().map(|item| scalar(item.get_ref())).collect::<Option<Vec<_>>>().ok_or_else(wrong)
            }
            other => Ok(vec![scalar(other).ok_or_else(wrong)?]),
        };
        let values = match (value, option) {
            (DeValue::Boolean(set), _) if !argument.get_action().takes_values() => {
                return Ok(set.then(|| format!("--{option}")).into_iter().collect());
            }
            _ if !argument.get_action().takes_values() => return Err(format!("{key} must be true or false")),
            (DeValue::Array(words), "cmd") if words.is_empty() => return Err("the command is empty".into()),
            (DeValue::Array(_), "cmd") => return Ok([vec!["--".into()], scalars(value)?].concat()),
            (DeValue::Table(table), "env" | "each" | "sweep") => {
                let mut entries: Vec<_> = table.iter().collect();
                entries.sort_by_key(|(key, _)| key.span().start);
                let entry = |(name, value): (&Spanned<std::borrow::Cow<str>>, &Spanned<DeValue>)| match value
                    .get_ref()
                {
                    list @ DeValue::Array(_) if option == "sweep" => Ok(format!(
                        "{}={}",
                        name.get_ref(),
                        scalars(list)?
                            .iter()
                            .map(|value| sweep_values::escape(value))
                            .collect::<Vec<_>>()
                            .join(",")
                    )),
                    single => Ok(format!("{}={}", name.get_ref(), scalar(single).ok_or_else(wrong)?)),
                };
                entries.into_iter().map(entry).collect::<Result<_, String>>()?
            }
            _ => scalars(value)?,
        };
        if values.iter().any(|value| value.contains('\0')) {
            return Err(format!("{key} has a NUL character in it"));
        }
        Ok(values.into_iter().map(|value| format!("--{option}={value}")).collect())
    }

    /// With its name, so that those who depend on a broken job are not blamed too.
    fn section(
        &mut self,
        table: &Spanned<DeValue>,
        defaults: &Settings,
    ) -> (Option<Section>, Option<String>) {
        let line = self.line(table.span().start);
        let mut settings: Settings = defaults
            .iter()
            .map(|(option, setting)| (option.clone(), Setting { line: 0, ..setting.clone() }))
            .collect();
        table
            .get_ref()
            .as_table()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| self.add(&mut settings, key, value.get_ref()));
        for (option, setting) in
            BATCH_KEYS.iter().filter_map(|option| settings.remove_entry(*option)).collect::<Vec<_>>()
        {
            self.fault(
                setting.line,
                format!("{} is about the whole batch: put it under [defaults]", option.replace('-', "_")),
            );
        }
        let values = |setting: Option<&Setting>| {
            setting
                .into_iter()
                .flat_map(|setting| &setting.words)
                .filter_map(|word| Some(word.split_once('=')?.1.to_owned()))
                .collect::<Vec<_>>()
        };
        let name = values(settings.get("name")).pop().filter(|name| !name.trim().is_empty());
        let mut said: Vec<&String> = settings
            .iter()
            .filter(|(option, _)| *option != "cmd" && !GRID_KEYS.contains(&option.as_str()))
            .flat_map(|(_, setting)| &setting.words)
            .collect();
        said.sort();
        let fingerprint = digest(
            said.into_iter()
                .chain(settings.get("cmd").into_iter().flat_map(|setting| &setting.words))
                .flat_map(|word| word.bytes().chain([0]))
                .collect::<Vec<_>>()
                .as_slice(),
        );

        let mut after = Vec::new();
        for (option, must_complete) in [("after-ok", true), ("after-any", false)] {
            let setting = settings.remove(option);
            let at = setting.as_ref().map_or(line, |setting| setting.line.max(line));
            after.extend(values(setting.as_ref()).into_iter().map(|name| (name, at, must_complete)));
        }
        let (Some(name), Some(command)) = (name.clone(), settings.remove("cmd")) else {
            self.fault(line, format!("the job has no {}", if name.is_none() { "name" } else { "command" }));
            return (None, name);
        };
        let words: Vec<String> =
            settings.into_values().chain([command]).flat_map(|setting| setting.words).collect();
        let options = self.parse(&words).map_err(|why| self.fault(line, why)).ok();
        (
            options.map(|options| Section {
                name: name.clone(),
                origin: self.origin(line).into(),
                options: Rc::new(options),
                fingerprint,
                after,
            }),
            Some(name),
        )
    }

    fn drafts(&mut self, sections: &[Section], broken: &[String]) -> Vec<Draft> {
        let (mut drafts, mut known): (Vec<Draft>, HashMap<String, Rc<str>>) = Default::default();
        let mut made: HashMap<&str, Vec<usize>> = HashMap::new();
        for section in self.in_order(sections, broken) {
            let points = grid::points(
                &section.options.sweep,
                self.faults,
                Some(&section.origin),
                MOST_JOBS - drafts.len(),
            );
            placeholders::unused(&section.options, &points)
                .for_each(|warning| output::warn(format!("{}: {warning}", section.origin)));
            let jobs_of = |(name, _, must_complete): &(String, usize, bool)| {
                made.get(name.as_str())
                    .into_iter()
                    .flatten()
                    .map(|&at| (at, *must_complete))
                    .collect::<Vec<_>>()
            };
            let after: Rc<[_]> = section.after.iter().flat_map(jobs_of).collect();
            for point in points {
                let mut sorted = point.clone();
                sorted.sort();
                let name = format!("{} {}", section.name, describe(&sorted)).trim_end().to_owned();
                if let Some(first) = known.insert(name.clone(), section.origin.clone()) {
                    self.faults.add(
                        Some(&section.origin),
                        Failure::usage(format!("the name `{name}` is repeated; it is first at {first}")),
                    );
                    continue;
                }
                made.entry(&section.name).or_default().push(drafts.len());
                let identity = Some((name, section.fingerprint.clone()));
                drafts.push(Draft {
                    options: section.options.clone(),
                    point,
                    origin: Some(section.origin.clone()),
                    after: after.clone(),
                    identity,
                });
            }
        }
        drafts
    }

    /// In the file's order, except that each comes after those that it depends on.
    fn in_order<'s>(&mut self, sections: &'s [Section], broken: &[String]) -> Vec<&'s Section> {
        let by_name: HashMap<&str, usize> =
            sections.iter().enumerate().map(|(at, section)| (section.name.as_str(), at)).collect();
        let (mut ordered, mut is_seen, mut is_done) =
            (Vec::new(), vec![false; sections.len()], vec![false; sections.len()]);
        for first in 0..sections.len() {
            // Each section on the way, with how many of its dependencies have been followed.
            let mut path =
                if std::mem::replace(&mut is_seen[first], true) { vec![] } else { vec![(first, 0)] };
            while let Some((at, followed)) = path.pop() {
                let Some((name, line, _)) = sections[at].after.get(followed) else {
                    is_done[at] = true;
                    ordered.push(&sections[at]);
                    continue;
                };
                path.push((at, followed + 1));
                match by_name.get(name.as_str()) {
                    None if broken.contains(name) => {}
                    None => self.fault(*line, format!("no job in the file is named `{name}`")),
                    Some(&next) if !std::mem::replace(&mut is_seen[next], true) => path.push((next, 0)),
                    Some(&next) if is_done[next] => {}
                    Some(&next) => {
                        let circle = path
                            .iter()
                            .skip_while(|(at, _)| *at != next)
                            .map(|(at, _)| sections[*at].name.as_str());
                        self.fault(
                            *line,
                            format!(
                                "these jobs wait for each other in a cycle: {} → {name}",
                                circle.collect::<Vec<_>>().join(" → ")
                            ),
                        );
                    }
                }
            }
        }
        ordered
    }
}

/// A value as it was typed: `0.10` is not `0.1`.
fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(number.to_string()),
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(truth) => Some(truth.to_string()),
        DeValue::Datetime(time) => Some(time.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
    }
}
