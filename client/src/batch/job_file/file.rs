//! Reading a job file's top level, and each of its `[[jobs]]` tables.

use std::rc::Rc;

use gpudibs_pool::digest;
use toml::Spanned;
use toml::de::DeValue;

use super::command_list;
use super::section::Section;
use crate::batch::planned::PlannedJob;
use crate::failure::{Failure, Result};
use crate::faults::Faults;
use crate::option_file::{BATCH_KEYS, GRID_KEYS, Reader, Setting, Settings, ValueKind, request_of, scalar};
use crate::request::BatchOptions;
use crate::sweep::{self, MOST_JOBS};

pub struct JobFile {
    /// Each after those that it depends on.
    pub planned: Vec<PlannedJob>,
    /// What the file says about the batch as a whole.
    pub batch: BatchOptions,
}

/// Reads as much as it can, and adds what is wrong to `faults`. `label` is what to call the file.
pub fn read(source: &str, label: &str, faults: &mut Faults) -> Result<JobFile> {
    let is_list = command_list::is_one(source, label);
    if [".yaml", ".yml", ".json", ".jsonl", ".csv", ".tsv"]
        .iter()
        .any(|ending| label.to_lowercase().ends_with(ending))
        && is_list
    {
        return Err(Failure::usage(format!("{label} is neither TOML nor a list of commands")).hint("for a job for each row of a table, or for each config, use `gpudibs submit` with --table or --each"));
    }
    check_size(source, label, is_list)?;
    let mut reader = Reader::new(source, label, faults);
    if is_list {
        let (batch, sections) = (BatchOptions::default(), reader.listed_commands(source));
        return Ok(JobFile { planned: reader.planned(&sections, &[]), batch });
    }
    let document = reader.parse(source)?;
    let (mut defaults, mut tables) = (Settings::new(), Vec::new());
    for (key, value) in &document {
        let line = reader.line(key.span().start);
        match (key.get_ref().as_ref(), value.get_ref()) {
            ("version", version) if scalar(version).as_deref() == Some("1") => {}
            ("version", _) => reader.fault(line, "this release of gpudibs reads version 1"),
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
    let batch = request_of(&batch);
    if tables.is_empty() || tables.len() > MOST_JOBS {
        reader.faults.add(
            Some(label),
            if tables.is_empty() { Failure::usage("it has no [[jobs]]") } else { sweep::too_many() },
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
    let planned = reader.planned(&sections, &broken);
    Ok(JobFile { planned, batch: batch.map_err(Failure::usage)?.batch })
}

/// Parsing takes many times a file's size in memory, so this comes first.
fn check_size(source: &str, label: &str, is_list: bool) -> Result<()> {
    const MOST_ITEMS: usize = 3_000_000;
    let starts_job = |line: &&str| {
        if is_list { !line.is_empty() && !line.starts_with('#') } else { line.starts_with("[[") }
    };
    let too_many = sweep::too_many();
    if source.lines().map(str::trim).filter(starts_job).count() > MOST_JOBS {
        let message = format!("{label}: {}", too_many.message);
        return Err(too_many.saying(message));
    } else if source.bytes().filter(|byte| b"\n,=[{".contains(byte)).count() > MOST_ITEMS {
        return Err(Failure::usage(format!("{label} has more than {MOST_ITEMS} lines, keys and values"))
            .hint("split it up"));
    }
    Ok(())
}

impl Reader<'_> {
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
        let values =
            |setting: Option<&Setting>| setting.map(|setting| setting.values.clone()).unwrap_or_default();
        let name = values(settings.get("name")).pop().filter(|name| !name.trim().is_empty());
        let fingerprint = fingerprint(&settings);

        let mut after = Vec::new();
        for (option, must_complete) in [("after-ok", true), ("after-any", false)] {
            let setting = settings.remove(option);
            let at = setting.as_ref().map_or(line, |setting| setting.line.max(line));
            after.extend(values(setting.as_ref()).into_iter().map(|name| (name, at, must_complete)));
        }
        let Some(name) = name.clone().filter(|_| settings.contains_key("cmd")) else {
            self.fault(line, format!("the job has no {}", if name.is_none() { "name" } else { "command" }));
            return (None, name);
        };
        let request = request_of(&settings).map_err(|why| self.fault(line, why)).ok();
        (
            request.map(|request| Section {
                name: name.clone(),
                origin: self.origin(line).into(),
                request: Rc::new(request),
                fingerprint,
                after,
            }),
            Some(name),
        )
    }
}

/// A digest of all that is said of a job. Pools keep it, so its form must never change: the options as words of a
/// command line, sorted, and then the command. A job's grid may change without making it another job.
fn fingerprint(settings: &Settings) -> String {
    let words = |(option, setting): (&String, &Setting)| -> Vec<String> {
        match setting.kind {
            ValueKind::Flag => setting.values.iter().map(|_| format!("--{option}")).collect(),
            ValueKind::Texts => setting.values.iter().map(|value| format!("--{option}={value}")).collect(),
            ValueKind::Arguments => ["--".into()].into_iter().chain(setting.values.clone()).collect(),
        }
    };
    let counted =
        settings.iter().filter(|(option, _)| *option != "cmd" && !GRID_KEYS.contains(&option.as_str()));
    let mut said = Vec::from_iter(counted.flat_map(words));
    said.sort();
    said.extend(settings.get_key_value("cmd").into_iter().flat_map(words));
    digest(&Vec::from_iter(said.iter().flat_map(|word| word.bytes().chain([0]))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_has_the_form_that_pools_keep() -> Result<()> {
        let text = "[[jobs]]\nname = 'a'\ncommand = ['x', 'y']\nsnapshot = true\nhold = false\nhosts = ['h2', 'h1']\n";
        let identity = read(text, "jobs.toml", &mut Faults::default())?.planned.remove(0).identity;
        let words = b"--host=h1\0--host=h2\0--name=a\0--snapshot\0--\0x\0y\0";
        assert_eq!(identity, Some(("a".into(), digest(words))));
        Ok(())
    }
}
