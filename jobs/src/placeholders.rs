//! Filling in `{KEY}`. Only declared keys are touched, so `${HOME}` and JSON pass as they are.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::rc::Rc;

use gpudibs_pool::OsText;

use crate::{Command, Spec, shell_text};

/// The value of each key, in the order of the keys.
pub type Point = Vec<(Rc<str>, Rc<str>)>;

/// What a value is put into.
#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    Text,
    Shell,
    Pattern,
}

#[derive(Debug, thiserror::Error)]
#[error("the value `{value}` of {key} cannot go into shell text, where the shell could act on it")]
pub struct NotInert {
    pub key: String,
    pub value: String,
}

/// Fills in a template in one pass, so that a value which looks like a placeholder stays as it is.
pub fn fill(template: &OsStr, point: &Point, medium: Medium) -> Result<OsString, NotInert> {
    let (mut filled, mut rest) = (Vec::new(), template.as_bytes());
    while let Some(open) = rest.iter().position(|&byte| byte == b'{') {
        let (before, inside) = (&rest[..open], &rest[open + 1..]);
        filled.extend(before);
        let found = point.iter().find_map(|(key, value)| {
            Some((key, value, inside.strip_prefix(key.as_bytes())?.strip_prefix(b"}")?))
        });
        let Some((key, value, after)) = found.filter(|_| !before.ends_with(b"$")) else {
            filled.push(b'{');
            rest = inside;
            continue;
        };
        match medium {
            Medium::Shell if !is_inert(value) => {
                return Err(NotInert { key: key.to_string(), value: value.to_string() });
            }
            Medium::Pattern => filled.extend(glob::Pattern::escape(value).as_bytes()),
            _ => filled.extend(value.as_bytes()),
        }
        rest = after;
    }
    filled.extend(rest);
    Ok(OsString::from_vec(filled))
}

/// Whether the value means the same to bash with or without quotes. An empty one would vanish.
pub fn is_inert(value: &str) -> bool {
    !value.is_empty() && value.chars().all(|c| c.is_alphanumeric() || "_-+.,:/=@%".contains(c))
}

/// The prefix of the built-in keys, which every job has and which are filled in on its host.
pub const OWN_PREFIX: &str = "gpudibs.";

/// The values of the built-in keys. `jobs` is the path of `jobs/`.
pub fn of_job(spec: &Spec, jobs: &Path) -> Point {
    let output = spec.output_dir(jobs);
    vec![
        ("gpudibs.id".into(), spec.job_id.as_str().into()),
        ("gpudibs.output".into(), output.to_string_lossy().into()),
    ]
}

/// The built-in key for the port. It is known only as an attempt starts, and so cannot be in an artifact's path.
pub fn port(number: u16) -> (Rc<str>, Rc<str>) {
    ("gpudibs.port".into(), number.to_string().into())
}

/// Fills in a command. Of a list of arguments, those that a shell is to run are shell text.
pub fn fill_command(command: &Command, point: &Point) -> Result<Command, NotInert> {
    let words = match command {
        Command::Shell(text) => return Ok(Command::Shell(OsText(fill(&text.0, point, Medium::Shell)?))),
        Command::Argv(words) => {
            fill_arguments(&Vec::from_iter(words.iter().map(|word| word.0.clone())), point)?
        }
    };
    Ok(Command::Argv(words.into_iter().map(OsText).collect()))
}

pub fn fill_arguments(words: &[OsString], point: &Point) -> Result<Vec<OsString>, NotInert> {
    // A value may itself be the shell's name, or its `-c`.
    let filled: Vec<OsString> =
        words.iter().map(|word| fill(word, point, Medium::Text)).collect::<Result<_, _>>()?;
    for at in shell_text::positions_in(&filled) {
        fill(&words[at], point, Medium::Shell)?;
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(template: &str, value: &str, medium: Medium) -> Option<String> {
        let point = vec![("a".into(), value.into()), ("HOME".into(), "x".into())];
        fill(OsStr::new(template), &point, medium).ok()?.into_string().ok()
    }

    #[test]
    fn only_declared_keys_are_touched_and_only_once() {
        assert_eq!(
            filled(r#"{"k": {a}} ${HOME} {b} {{a}} {"#, "{HOME}", Medium::Text).unwrap(),
            r#"{"k": {HOME}} ${HOME} {b} {{HOME}} {"#
        );
    }

    #[test]
    fn shell_text_takes_only_values_that_a_shell_leaves_alone() {
        assert_eq!(filled("x {a}", "runs/é-1.5e+3,b", Medium::Shell).unwrap(), "x runs/é-1.5e+3,b");
        for value in
            ["", "a b", "$(id)", "`id`", "a;b", "*", "~", "'", "\"", "a\nb", "{1..3}", "#", "a>b", "\\"]
        {
            assert_eq!(filled("x {a}", value, Medium::Shell), None, "{value}");
            assert!(filled("x", value, Medium::Shell).is_some());
        }
    }
}
