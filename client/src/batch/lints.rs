//! Noticing a sweep that cannot be what its user meant.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use gpudibs_jobs::placeholders::Point;
use gpudibs_jobs::shell_text::{self, Word};
use gpudibs_jobs::slurm_script;
use gpudibs_pool::variables;

use crate::failure::{Failure, Result};
use crate::request::JobRequest;
use crate::sweep;

pub fn warnings(request: &JobRequest, points: &[Point]) -> Vec<String> {
    let (Some(first), Some(last)) = (points.first().filter(|point| !point.is_empty()), points.last()) else {
        return Vec::new();
    };
    let texts = Vec::from_iter(request.texts().iter().map(|text| text.to_string_lossy().into_owned()));
    let fills_in = |text: &str, key: &str| {
        let (text, key) = (text.to_lowercase(), key.to_lowercase());
        text.contains(&format!("{{{key}}}")) || text.contains(&format!("{{{key}."))
    };
    let mut warnings = Vec::new();
    for ((key, value), (_, last_value)) in first.iter().zip(last) {
        let variable = variables::parameter(key);
        let is_array_index = request.script.is_some() && **key == *slurm_script::ARRAY_KEY;
        if !is_array_index && !texts.iter().any(|text| fills_in(text, key) || text.contains(&variable)) {
            warnings.push(format!(
                "the key {key} is used neither as {{{key}}} nor as ${variable}; unless the program reads that variable, its values make no difference"
            ));
        }
        let is_range = value
            .split_once('-')
            .is_some_and(|ends| [ends.0, ends.1].iter().all(|end| end.parse::<u32>().is_ok()));
        if (is_range && value == last_value) || (value.starts_with('[') && points.len() == 1) {
            warnings.push(format!("{key} has the value `{value}`; a list is written A,B,C and a range 1..5"));
        }
    }
    for word in texts.iter().flat_map(|text| text.split([' ', '='])) {
        let key = word
            .strip_prefix('{')
            .and_then(|rest| rest.strip_suffix('}'))
            .filter(|key| sweep::check_key(key).is_ok());
        let is_unknown = key.is_some() && !first.iter().any(|(key, _)| fills_in(word, key));
        warnings
            .extend(is_unknown.then(|| format!("{word} is no key of the sweep, and is passed on as it is")));
    }

    warnings
}

/// Refuses a key where it would silently not be filled in.
pub fn check(request: &JobRequest, points: &[Point]) -> Result<()> {
    for (key, _) in points.first().into_iter().flatten() {
        let (placeholder, variable) = (format!("{{{key}}}"), variables::parameter(key));
        let has_it = |text: &OsStr| text.to_string_lossy().replace("${", "").contains(&placeholder);
        let of_batch =
            [request.batch.batch.as_deref().map(OsStr::new), request.batch.on_batch_end.as_deref()];
        if is_taken_for_variable(request, key) {
            return Err(Failure::usage(format!(
                "${placeholder} would be empty, since the key {key} is no shell variable"
            ))
            .hint(format!("write {placeholder}, or ${variable}")));
        }
        if request.piped_script().is_some_and(has_it) && !request.texts().iter().any(|text| has_it(text)) {
            return Err(Failure::usage(format!("{placeholder} is not filled in within standard input"))
                .hint(format!("read the variable {variable}")));
        }
        if of_batch.into_iter().flatten().any(has_it) {
            return Err(Failure::usage(format!(
                "{placeholder} cannot be filled in for --batch or --on-batch-end, which are about all the jobs"
            )));
        }
    }
    Ok(())
}

/// Whether the job's shell expands a variable with the key's name, which nothing sets.
fn is_taken_for_variable(request: &JobRequest, key: &str) -> bool {
    let is_assigned =
        |text: &OsString| shell_text::commands(text.as_bytes()).iter().any(|words| assigns(words, key));
    let is_set = request.variable_names().iter().any(|name| name == key)
        || std::env::var_os(key).is_some()
        || request.shell_texts().any(is_assigned);
    !is_set && request.shell_texts().any(|text| expands(&text.to_string_lossy(), key))
}

fn assigns(words: &[Word], name: &str) -> bool {
    let is_bound = words.iter().any(|word| word.value == "for" || word.value == "read")
        && words.iter().any(|word| word.value == name);
    let is_prefix = |word: &&Word| {
        word.value.as_bytes().contains(&b'=')
            || ["export", "local", "declare", "do", "then"].iter().any(|it| word.value == *it)
    };
    let may_set_any = [".", "source", "eval"].iter().any(|builtin| words[0].value == *builtin);
    may_set_any
        || is_bound
        || words
            .iter()
            .take_while(is_prefix)
            .any(|word| word.value.as_bytes().starts_with(format!("{name}=").as_bytes()))
}

/// Whether the shell would expand that variable. Between single quotes it is for the program, as Hydra's are.
fn expands(text: &str, name: &str) -> bool {
    let (mut quote, mut chars) = (None, text.char_indices());
    while let Some((at, c)) = chars.next() {
        match (quote, c) {
            (Some(open), _) if open == c => quote = None,
            (Some('\''), _) => {}
            (None, '\'' | '"') => quote = Some(c),
            (_, '\\') => drop(chars.next()),
            (_, '$') => {
                let rest = &text[at + 1..];
                let is_bare = rest
                    .strip_prefix(name)
                    .is_some_and(|after| !after.starts_with(|c: char| c.is_alphanumeric() || c == '_'));
                if is_bare
                    || [format!("{{{name}}}"), format!("{{{name}.")]
                        .iter()
                        .any(|start| rest.starts_with(start))
                {
                    return true;
                }
            }
            _ => {}
        }
    }
    false
}
