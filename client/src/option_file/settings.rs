//! From a file's keys and values to a request.

use std::collections::BTreeMap;

use gpudibs_jobs::sweep_values;
use gpudibs_policy::InvalidValue;
use gpudibs_pool::text;
use toml::Spanned;
use toml::de::DeValue;

use crate::request::{JobRequest, OPTIONS, Setter};

/// Keys that are spelt otherwise than their options.
const SPELLINGS: [(&str, &str); 4] =
    [("command", "cmd"), ("hosts", "host"), ("exclude_hosts", "exclude-host"), ("artifacts", "artifact")];
pub const ACTIVATIONS: [&str; 4] = ["conda", "venv", "venv-activate", "conda-activate"];
/// The options that say which jobs there are.
pub const GRID_KEYS: [&str; 3] = ["sweep", "each", "table"];
/// The options that are about a batch as a whole.
pub const BATCH_KEYS: [&str; 3] = ["batch", "max-running", "on-batch-end"];

/// One key's value.
#[derive(Clone)]
pub struct Setting {
    pub line: usize,
    pub kind: ValueKind,
    pub values: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ValueKind {
    /// It has one value if it is true, and none if it is false.
    Flag,
    Texts,
    /// A command as a list of words.
    Arguments,
}

/// By the long name of the option.
pub type Settings = BTreeMap<String, Setting>;

impl Setting {
    pub fn read(line: usize, key: &str, value: &DeValue) -> Result<Setting, InvalidValue> {
        setting_of(line, key, &option_of(key), value)
    }

    /// `false` or an empty list sets nothing, and turns a default off.
    pub fn is_off(&self) -> bool {
        self.values.is_empty()
    }

    pub fn apply(&self, option: &str, request: &mut JobRequest) -> Result<(), InvalidValue> {
        match setter_of(option) {
            _ if self.kind == ValueKind::Arguments => {
                request.argv = self.values.iter().map(Into::into).collect()
            }
            Some(Setter::Flag(set)) => self.values.iter().for_each(|_| set(request)),
            Some(Setter::One(_)) if self.values.len() > 1 => {
                return Err("it takes one value, not a list".into());
            }
            Some(Setter::One(set) | Setter::Many(set)) => {
                for value in &self.values {
                    set(request, value).map_err(|why| format!("invalid value '{value}': {why}"))?;
                }
            }
            None => return Err("there is no such option".into()),
        }
        Ok(())
    }
}

pub fn request_of(settings: &Settings) -> Result<JobRequest, InvalidValue> {
    let mut activations =
        ACTIVATIONS.iter().filter(|option| settings.get(**option).is_some_and(|it| !it.is_off()));
    if let Some((first, second)) = activations.next().zip(activations.next()) {
        return Err(format!("{first} cannot be used with {second}").replace('-', "_").into());
    }
    let mut request = JobRequest::default();
    for (option, setting) in settings {
        request.defaults.note_given(option, setting.values.clone());
    }
    settings.iter().try_for_each(|(option, setting)| setting.apply(option, &mut request)).map(|()| request)
}

fn setter_of(option: &str) -> Option<&'static Setter> {
    OPTIONS.iter().find(|(name, _)| *name == option).map(|(_, setter)| setter)
}

/// The long name of the option that a key stands for.
pub fn option_of(key: &str) -> String {
    let spelling = SPELLINGS.iter().find(|(spelling, _)| *spelling == key);
    spelling.map_or_else(|| key.replace('_', "-"), |(_, option)| (*option).into())
}

/// The key that the manual has for an option.
pub fn key_of(option: &str) -> String {
    let spelling = SPELLINGS.iter().find(|(_, known)| *known == option);
    spelling.map_or_else(|| option.replace('-', "_"), |(spelling, _)| (*spelling).into())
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

fn setting_of(line: usize, key: &str, option: &str, value: &DeValue) -> Result<Setting, InvalidValue> {
    let Some(setter) = setter_of(option) else {
        let known: Vec<String> = OPTIONS.iter().map(|(name, _)| key_of(name)).collect();
        return Err(format!(
            "unknown key `{key}`; did you mean `{}`?",
            text::nearest(key, known.iter().map(String::as_str)).unwrap_or_default()
        )
        .into());
    };
    let wrong = || InvalidValue::from(format!("{key} cannot have this kind of value"));
    let scalars = |value: &DeValue| match value {
        DeValue::Array(items) => {
            items.iter().map(|item| scalar(item.get_ref())).collect::<Option<Vec<_>>>().ok_or_else(wrong)
        }
        other => Ok(vec![scalar(other).ok_or_else(wrong)?]),
    };
    let is_flag = matches!(setter, Setter::Flag(_));
    let values = match (value, option) {
        (DeValue::Boolean(is_set), _) if is_flag => {
            return Ok(Setting {
                line,
                kind: ValueKind::Flag,
                values: Vec::from_iter(is_set.then(String::new)),
            });
        }
        _ if is_flag => return Err(format!("{key} must be true or false").into()),
        (DeValue::Boolean(false), _) if option != "cmd" => Vec::new(),
        (DeValue::Array(words), "cmd") if words.is_empty() => return Err("the command is empty".into()),
        (DeValue::Array(_), "cmd") => {
            return Ok(Setting { line, kind: ValueKind::Arguments, values: scalars(value)? });
        }
        (DeValue::Table(table), "env" | "each" | "sweep") => {
            let mut entries: Vec<_> = table.iter().collect();
            entries.sort_by_key(|(key, _)| key.span().start);
            let entry =
                |(name, value): (&Spanned<std::borrow::Cow<str>>, &Spanned<DeValue>)| match value.get_ref() {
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
            entries.into_iter().map(entry).collect::<Result<_, InvalidValue>>()?
        }
        _ => scalars(value)?,
    };
    if values.iter().any(|value| value.contains('\0')) {
        return Err(format!("{key} has a NUL character in it").into());
    }
    Ok(Setting { line, kind: ValueKind::Texts, values })
}

/// Why an option has no default, if it has none.
pub fn refusal_as_default(option: &str) -> Option<&'static str> {
    match option {
        "pool" => Some("a project cannot choose the pool; set `pool` at the top of your config.toml"),
        "cmd" | "script" => Some("the command has no default"),
        "profile" | "no-defaults" => Some("only the command line or a job file chooses among the defaults"),
        _ => None,
    }
}
