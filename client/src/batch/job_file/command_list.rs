//! A job file that is a plain list: each line is the shell text of one job.

use std::collections::HashMap;
use std::rc::Rc;

use gpudibs_jobs::shell_text;
use gpudibs_pool::digest;

use super::section::Section;
use crate::option_file::Reader;
use crate::request::JobRequest;

/// A line that starts with one of these, and is nothing more, only makes sense before other lines of a script.
const SCRIPT_WORDS: [&str; 13] =
    ["cd", "export", "source", ".", "set", "module", "for", "while", "if", "do", "done", "then", "fi"];

/// TOML's first line is a table's header, or has a key. A command that starts with an assignment has more after it.
pub fn is_one(source: &str, label: &str) -> bool {
    let Some(first) = source.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'))
    else {
        return false;
    };
    let has_key = first.split_once('=').is_some_and(|(key, _)| {
        let name = key.trim_end();
        !name.contains(' ')
            && (name != key
                || ["version", "jobs", "defaults", "batch", "max_running", "on_batch_end"].contains(&name))
    });
    !label.to_lowercase().ends_with(".toml")
        && !has_key
        && !source.lines().any(|line| ["[[jobs]]", "[defaults]"].contains(&line.trim()))
}

impl Reader<'_> {
    /// A job is known by its text, so that lines can be added and moved.
    pub(super) fn listed_commands(&mut self, source: &str) -> Vec<Section> {
        let (mut sections, mut seen, mut lines) = (Vec::new(), HashMap::new(), (1..).zip(source.lines()));
        while let Some((line, first)) = lines.next() {
            let mut text = first.trim().to_owned();
            if text.is_empty() || text.starts_with('#') {
                continue;
            }
            while let Some((_, more)) = text.ends_with('\\').then(|| lines.next()).flatten() {
                text = format!("{text}\n{}", more.trim_end());
            }
            if let Some(why) = unfit(&text) {
                self.fault(line, format!("each line is a job of its own, and this one {why}"));
                continue;
            }
            let repeats = seen.entry(text.clone()).and_modify(|count| *count += 1).or_insert(1);
            let fingerprint = digest(format!("{repeats} {text}").as_bytes());
            let request = JobRequest::shell(text);
            sections.push(Section {
                name: format!("{}-{}", request.sweep_name().unwrap_or_default(), &fingerprint[..12]),
                origin: self.origin(line).into(),
                request: Rc::new(request),
                fingerprint,
                after: Vec::new(),
            });
        }
        sections
    }
}

fn unfit(text: &str) -> Option<&'static str> {
    let commands = shell_text::commands(text.as_bytes());
    let prepares = |words: &[shell_text::Word]| {
        let is_assignment = words.iter().all(|word| word.value.as_encoded_bytes().contains(&b'='));
        is_assignment
            || SCRIPT_WORDS.iter().any(|known| words[0].value == *known)
            || words.get(1).is_some_and(|word| word.value == "activate")
    };
    if text.ends_with('&') {
        Some("would end at once, for its &")
    } else {
        commands
            .iter()
            .all(|words| prepares(words))
            .then_some("is part of a script; join it to its command with &&")
    }
}
