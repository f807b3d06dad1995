//! `--sweep`, `--each` and `--table`, and the grid that they make together.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use gpudibs_pool::variables;

use super::{Faults, MOST_JOBS, Point, table};
use crate::failure::{Failure, Result};
use crate::user_settings::expand_home;

pub(super) const MANY: &str = "Many jobs";

#[derive(Clone, clap::Args)]
pub struct SweepOptions {
    /// One job for each value, filled in for {KEY}. Write \, for a comma in a value
    #[arg(long, value_name = "KEY=A,B,C|KEY=1..5", help_heading = MANY)]
    sweep: Vec<String>,
    /// One job for each path that matches; ** matches a tree of folders
    #[arg(long, value_name = "KEY=GLOB", help_heading = MANY)]
    each: Vec<String>,
    /// One job for each row of a CSV or TSV file, whose header names the keys
    #[arg(long, value_name = "FILE", help_heading = MANY)]
    table: Vec<PathBuf>,
}

impl SweepOptions {
    pub fn is_empty(&self) -> bool {
        self.sweep.is_empty() && self.each.is_empty() && self.table.is_empty()
    }
}

/// Every combination, the last key changing fastest. With no key, one empty point. `room` is how many
/// more jobs there may be.
pub fn points(options: &SweepOptions, faults: &mut Faults, origin: Option<&str>, room: usize) -> Vec<Point> {
    let mut axes: Vec<Vec<Point>> =
        options.table.iter().map(|file| table::read(&expand_home(file), faults)).collect();
    let single = options
        .sweep
        .iter()
        .map(|text| axis(text, "--sweep", values))
        .chain(options.each.iter().map(|text| axis(text, "--each", matches)));
    axes.extend(single.map(|axis| faults.note(origin, axis).unwrap_or_default()));

    let names: Vec<String> = axes
        .iter()
        .filter_map(|axis| axis.first())
        .flatten()
        .map(|(key, _)| variables::parameter(key))
        .collect();
    if let Some(twice) = names.iter().enumerate().find(|(at, name)| names[..*at].contains(name)) {
        faults.add(origin, Failure::usage(format!("two keys would both set {}", twice.1)));
        return Vec::new();
    }
    if axes.iter().try_fold(1usize, |size, axis| size.checked_mul(axis.len())).is_none_or(|size| size > room)
    {
        faults.add(origin, too_many());
        return Vec::new();
    }
    axes.iter().fold(vec![Point::new()], |points, axis| {
        points.iter().flat_map(|point| axis.iter().map(|more| [&point[..], more].concat())).collect()
    })
}

pub fn too_many() -> Failure {
    Failure::usage(format!("that is more than {MOST_JOBS} jobs")).hint("split it up, or let each job do more")
}

pub fn check_key(key: &str) -> Result<()> {
    if key.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    {
        return Ok(());
    }
    Err(Failure::usage(format!(
        "`{key}` cannot be a key: start with a letter, and use only a to z, digits and _ - ."
    )))
}

fn axis(text: &str, option: &str, expand: fn(&str) -> Result<Vec<String>>) -> Result<Vec<Point>> {
    let (key, rest) = text
        .split_once('=')
        .ok_or_else(|| Failure::usage(format!("{option} {text} has no KEY= before it")))?;
    check_key(key)?;
    let key: Rc<str> = key.into();
    Ok(expand(rest)?.into_iter().map(|value| vec![(key.clone(), value.into())]).collect())
}

/// Values stay as typed. An escaped dot keeps one from being read as a range.
fn values(list: &str) -> Result<Vec<String>> {
    if list.is_empty() {
        return Err(Failure::usage("a sweep has no values"));
    }
    let (mut values, mut value, mut is_literal) = (Vec::new(), String::new(), false);
    let mut chars = list.chars().map(Some).chain([None]).peekable();
    while let Some(next) = chars.next() {
        match (next, chars.peek()) {
            (Some('\\'), Some(&Some(escaped @ (',' | '\\' | '.')))) => {
                value.push(escaped);
                is_literal = true;
                chars.next();
            }
            (Some(',') | None, _) => {
                let (value, is_literal) = (std::mem::take(&mut value), std::mem::take(&mut is_literal));
                values.extend(if is_literal { None } else { range(&value)? }.unwrap_or_else(|| vec![value]));
                if values.len() > MOST_JOBS {
                    return Err(too_many());
                }
            }
            (Some(c), _) => value.push(c),
        }
    }
    Ok(values)
}

/// The inverse of [`values`], for one value.
pub fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace(',', r"\,").replace("..", r"\.\.")
}

/// `1..5`, with both ends. `01..10` keeps its width.
fn range(text: &str) -> Result<Option<Vec<String>>> {
    let ends = text
        .split_once("..")
        .and_then(|(first, last)| Some((first, first.parse::<i128>().ok()?, last.parse::<i128>().ok()?)));
    let Some((first, low, high)) = ends else { return Ok(None) };
    if low > high {
        return Err(Failure::usage(format!("the range {text} runs backwards")));
    }
    if high.abs_diff(low) >= MOST_JOBS as u128 {
        return Err(too_many());
    }
    let width = if first.starts_with('0') { first.len().min(64) } else { 0 };
    Ok(Some((low..=high).map(|number| format!("{number:0width$}")).collect()))
}

fn matches(pattern: &str) -> Result<Vec<String>> {
    let paths = find(&expand_home(Path::new(pattern)).to_string_lossy())?.take(MOST_JOBS + 1);
    let text = |path: PathBuf| {
        path.into_os_string()
            .into_string()
            .map_err(|path| Failure::usage(format!("the path {} is not UTF-8", path.display())))
    };
    let found: Vec<String> = paths.map(text).collect::<Result<_>>()?;
    if found.is_empty() {
        return Err(Failure::usage(format!("nothing matches {pattern}"))
            .hint("patterns start from the current folder"));
    }
    Ok(found)
}

/// In alphabetical order. As in a shell, a wildcard does not match a leading dot.
pub fn find(pattern: &str) -> Result<impl Iterator<Item = PathBuf> + use<>> {
    // A last `**` would match only folders.
    let whole = if pattern.ends_with("**") { format!("{pattern}/*") } else { pattern.into() };
    let names_hidden = pattern.split('/').any(|part| part.starts_with('.') && part.contains(['*', '?', '[']));
    let options =
        glob::MatchOptions { require_literal_leading_dot: !names_hidden, ..glob::MatchOptions::new() };
    Ok(glob::glob_with(&whole, options)
        .map_err(|error| Failure::usage(format!("`{pattern}` is not a pattern: {}", error.msg)))?
        .flatten())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_stay_as_typed_and_ranges_include_both_ends() {
        assert_eq!(
            values(r"0.10,1e-3, x,a\,b,C:\dir,").unwrap(),
            ["0.10", "1e-3", " x", "a,b", r"C:\dir", ""]
        );
        assert_eq!(
            values(r"-1..1,08..10,../x,1\.\.2").unwrap(),
            ["-1", "0", "1", "08", "09", "10", "../x", "1..2"]
        );
        for wrong in ["", "5..1", "1..999999999999"] {
            assert!(values(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_escaped_value_reads_back_as_itself() {
        for value in [r"a,b\", "1..3", r"\,", "...", r"\."] {
            assert_eq!(values(&escape(value)).unwrap(), [value]);
        }
    }
}
