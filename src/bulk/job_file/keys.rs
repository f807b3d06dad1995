//! From a key and its value to the words of a command line.

use clap::FromArgMatches;
use gpudibs_jobs::sweep_values;
use gpudibs_pool::text;
use toml::Spanned;
use toml::de::DeValue;

use super::{Reader, Setting, Settings};
use crate::request::Options;

/// Keys that are spelt otherwise than their options.
const SPELLINGS: [(&str, &str); 4] =
    [("command", "cmd"), ("hosts", "host"), ("exclude_hosts", "exclude-host"), ("artifacts", "artifact")];
const ACTIVATIONS: [&str; 4] = ["conda", "venv", "venv-activate", "conda-activate"];

impl Reader<'_> {
    pub(super) fn parse(&mut self, words: &[String]) -> Result<Options, String> {
        let options = self
            .parser
            .try_get_matches_from_mut(words)
            .and_then(|matches| Options::from_arg_matches(&matches));
        options.map_err(|error| {
            error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
        })
    }

    /// Adds one key, over any default for it. A wrong one is noted and left out.
    pub(super) fn add(
        &mut self,
        settings: &mut Settings,
        key: &Spanned<std::borrow::Cow<str>>,
        value: &DeValue,
    ) {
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
}

/// A value as it was typed: `0.10` is not `0.1`.
pub fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(number.to_string()),
        DeValue::Float(number) => Some(number.to_string()),
        DeValue::Boolean(truth) => Some(truth.to_string()),
        DeValue::Datetime(time) => Some(time.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => None,
    }
}
