//! Host names, and lists of them such as `hosts.txt`.

use std::collections::HashSet;
use std::path::Path;

use gpudibs_policy::{InvalidValue, Needs};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{Error, Result};

pub const MOST_HOSTS: usize = 10_000;
const LONGEST_NAME: usize = 120;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Ssh,
    Local,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: String,
    /// What ssh is told to reach.
    pub destination: String,
    /// The interface, or its address, at which the other hosts of a job reach it.
    pub address: Option<String>,
    pub transport: Transport,
    pub enabled: bool,
    pub note: Option<String>,
    pub exclude_gpus: Vec<u32>,
    /// Whether it sees the pool. If not, the two paths say where gpudibs may write on it.
    pub shared: bool,
    pub remote_root: String,
    pub sync_path: String,
}

impl Host {
    pub fn new(name: &str, transport: Transport) -> Host {
        Host {
            name: name.into(),
            destination: name.into(),
            address: None,
            transport: if name == "localhost" { Transport::Local } else { transport },
            enabled: true,
            note: None,
            exclude_gpus: Vec::new(),
            shared: true,
            remote_root: "~/.gpudibs".into(),
            sync_path: "~/gpudibs".into(),
        }
    }

    /// Whether a job may be sent here.
    pub fn takes(&self, needs: &Needs) -> bool {
        let may_be_synced = (needs.sync || !needs.hosts.is_empty()) && !needs.spans_hosts();
        needs.allows_host(&self.name) && (self.shared || may_be_synced)
    }

    /// What to say of a host that is not enabled.
    pub fn disabled_reason(&self) -> String {
        self.note.as_ref().map_or("disabled".into(), |note| format!("disabled: {note}"))
    }
}

/// A name becomes an argument of ssh and part of file names, so it is kept plain.
pub fn check_name(name: &str) -> Result<(), InvalidValue> {
    let plain = |c: &char| c.is_ascii_alphanumeric() || "._-@:".contains(*c);
    if name.is_empty() {
        Err("a host name is empty".into())
    } else if name.len() > LONGEST_NAME {
        Err(format!("a host name is longer than {LONGEST_NAME} characters").into())
    } else if name.starts_with('-') || name.contains("@-") {
        Err(format!("the host name `{name}` starts with `-`, which ssh would take for an option").into())
    } else if name.starts_with('.') {
        Err(format!("the host name `{name}` starts with a dot").into())
    } else if name.contains(char::is_whitespace) {
        Err(format!("the host name `{name}` has a space in it: write one host a line").into())
    } else if let Some(odd) = name.chars().find(|c| !plain(c)) {
        Err(format!("the host name `{name}` has {odd:?} in it: use letters, digits and . _ - @ :").into())
    } else {
        Ok(())
    }
}

/// The names in a pattern such as `gpu[01-04,07]`.
pub fn expand(pattern: &str) -> Result<Vec<String>, InvalidValue> {
    let too_many = || format!("`{pattern}` names more than {MOST_HOSTS} hosts");
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('[') {
        let (inside, after) =
            after.split_once(']').ok_or_else(|| format!("`{pattern}` has a [ without a ]"))?;
        let mut numbers = Vec::new();
        for range in inside.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last) = (first.trim(), last.trim());
            let (low, high) = match (first.parse::<u128>(), last.parse::<u128>()) {
                (Ok(low), Ok(high)) if low <= high && !range.contains('+') => (low, high),
                _ => {
                    return Err(
                        format!("`[{inside}]` is not a rising range of numbers, such as [01-16]").into()
                    );
                }
            };
            if high - low >= MOST_HOSTS as u128
                || (numbers.len() + (high - low) as usize + 1) * names.len() > MOST_HOSTS
            {
                return Err(too_many().into());
            }
            // Any wider would be refused just the same.
            let width = first.len().min(LONGEST_NAME + 1);
            numbers.extend((low..=high).map(|number| format!("{number:0width$}")));
        }
        check_name(&format!("{}{before}0", names[0]))?;
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{before}{number}")))
            .collect();
        rest = after;
    }
    names.into_iter().map(|name| name + rest).map(|name| check_name(&name).map(|()| name)).collect()
}

/// The parts of a list with commas, but for those within brackets.
pub fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    list.split(move |c| {
        depth += i32::from(matches!(c, '[' | '(')) - i32::from(matches!(c, ']' | ')'));
        c == ',' && depth == 0
    })
}

/// The names in a list such as `gpu01,gpu[04-06]`.
pub fn expand_list(list: &str) -> Result<Vec<String>, InvalidValue> {
    Ok(split_list(list).map(|pattern| expand(pattern.trim())).collect::<Result<Vec<_>, _>>()?.concat())
}

/// The inverse of [`expand`], for neighbours that differ only in a last number.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let split = |name: &'a str| name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let next_of =
        |number: &str| Some(format!("{:01$}", u64::from(number.parse::<u32>().ok()?) + 1, number.len()));
    let names: Vec<_> = names.into_iter().map(split).collect();
    let runs = names.chunk_by(|a, b| a.0 == b.0 && next_of(a.1).is_some_and(|next| next == b.1));
    runs.flat_map(|run| match run {
        [(stem, first), _, .., (_, last)] => vec![format!("{stem}[{first}-{last}]")],
        few => few.iter().map(|(stem, number)| format!("{stem}{number}")).collect(),
    })
    .collect()
}

/// A line of a hostfile of MPI or DeepSpeed, such as `n1 slots=8`, without what follows the name.
fn without_slots(line: &str) -> &str {
    let is_slots =
        |word: &str| ["slots=", "max_slots=", "max-slots="].iter().any(|key| word.starts_with(key));
    line.split_once(char::is_whitespace)
        .filter(|(_, rest)| rest.split_whitespace().all(is_slots))
        .map_or(line, |(name, _)| name)
}

/// One pattern a line, with `#` comments. A repeat counts once.
pub fn parse_list(text: &str, path: &Path) -> Result<Vec<String>> {
    let mut seen = HashSet::new();
    let mut names = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let fault = |why| Error::Settings { path: path.into(), line: Some(number), why };
        let line = line.split('#').next().unwrap_or(line).trim();
        let is_group = line.starts_with('[')
            && line.ends_with(']')
            && line.contains(char::is_alphabetic)
            && line.matches('[').count() == 1;
        if is_group || line.contains(" ansible_") {
            return Err(fault(format!(
                "this is an Ansible inventory; list its hosts with: ansible -i {} all --list-hosts | tail -n +2",
                path.display()
            )));
        }
        let pattern = without_slots(line);
        if pattern.is_empty() {
            continue;
        }
        names.extend(
            expand(pattern)
                .map_err(|why| fault(why.to_string()))?
                .into_iter()
                .filter(|name| seen.insert(name.clone())),
        );
        if names.len() > MOST_HOSTS {
            return Err(fault(format!("the list names more than {MOST_HOSTS} hosts")));
        }
    }
    Ok(names)
}

/// The names in several such lists.
pub fn expand_lists(lists: &[String]) -> std::result::Result<Vec<String>, InvalidValue> {
    Ok(lists.iter().map(|list| expand_list(list)).collect::<std::result::Result<Vec<_>, _>>()?.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folded_names_expand_to_the_same() {
        let names = ["g8", "g9", "g10", "a", "a", "h01", "h02", "h04", "h05", "h06"];
        assert_eq!(fold(names), ["g[8-10]", "a", "a", "h01", "h02", "h[04-06]"]);
        assert_eq!(
            fold(names).iter().flat_map(|pattern| expand(pattern).unwrap()).collect::<Vec<_>>(),
            names
        );
    }

    #[test]
    fn ranges_keep_their_width_and_combine() {
        assert_eq!(expand("gpu[08-10,3].lab").unwrap(), ["gpu08.lab", "gpu09.lab", "gpu10.lab", "gpu3.lab"]);
        assert_eq!(expand("r[1-2]n[1-2]").unwrap(), ["r1n1", "r1n2", "r2n1", "r2n2"]);
    }

    #[test]
    fn huge_ranges_are_refused_before_they_are_built() {
        for pattern in
            ["gpu[1-1000000000]", "a[1-9999]b[1-9999]", "a[0-340282366920938463463374607431768211455]"]
        {
            assert!(expand(pattern).unwrap_err().to_string().contains("more than 10000 hosts"), "{pattern}");
        }
    }

    #[test]
    fn names_that_ssh_or_a_path_would_misread_are_refused() {
        for pattern in ["-oProxyCommand=x", "me@-x", "a b", "a/b", "..", "a;b", "a[2-1]", "a[1", "a[x]", ""] {
            assert!(expand(pattern).is_err(), "{pattern}");
        }
    }

    #[test]
    fn a_list_skips_comments_blanks_and_repeats_and_errors_name_their_line() {
        let path = Path::new("hosts.txt");
        assert_eq!(parse_list("# lab\n\n  a1 # old\na[1-2]\t\n", path).unwrap(), ["a1", "a2"]);
        assert!(parse_list("a\n\n-b\n", path).unwrap_err().to_string().starts_with("hosts.txt, line 3: "));
    }
}
