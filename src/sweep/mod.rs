//! `--sweep`, `--each` and `--table`, and the grid that they make together.

pub mod fields;
mod odd_rows;
pub mod table;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gpudibs_jobs::placeholders::{self, Point};
use gpudibs_jobs::sweep_values::{self, Fault};
use gpudibs_pool::variables;

use crate::failure::{Failure, Result};
use crate::faults::Faults;
use crate::user_settings::expand_home;

pub const MOST_JOBS: usize = 100_000;
/// Jobs times keys.
const MOST_VALUES: usize = 5_000_000;
pub const MANY: &str = "Many jobs";

#[derive(Clone, clap::Args)]
pub struct SweepOptions {
    /// One job for each value, filled in for {KEY}. A comma inside brackets, or written \, stays in its value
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
    /// The keys that stand for files.
    pub fn file_keys(&self) -> Vec<&str> {
        self.each.iter().filter_map(|each| Some(each.split_once('=')?.0)).collect()
    }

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
    let Some(size) =
        axes.iter().try_fold(1usize, |size, axis| size.checked_mul(axis.len())).filter(|&size| size <= room)
    else {
        faults.add(origin, too_many());
        return Vec::new();
    };
    if size * names.len() > MOST_VALUES {
        faults.add(origin, too_many_values());
        return Vec::new();
    }
    axes.iter().fold(vec![Point::new()], |points, axis| {
        points.iter().flat_map(|point| axis.iter().map(|more| [&point[..], more].concat())).collect()
    })
}

/// The point, with each key that the texts have only in another case of letters under that spelling too. A
/// spreadsheet's `LR` so fills in `{lr}`.
pub fn in_spellings_of(texts: &[OsString], point: &Point) -> Point {
    let texts = Vec::from_iter(texts.iter().map(|text| text.to_string_lossy()));
    let mentioned = Vec::from_iter(
        texts
            .iter()
            .flat_map(|text| text.split('{').skip(1))
            .filter_map(|rest| Some(rest.split_once('}')?.0)),
    );
    let spellings = point.iter().filter(|(key, _)| !mentioned.contains(&&**key)).flat_map(|(key, value)| {
        mentioned
            .iter()
            .filter(|name| name.eq_ignore_ascii_case(key))
            .map(|name| (Rc::from(*name), value.clone()))
    });
    point.iter().cloned().chain(spellings).collect()
}

pub fn too_many() -> Failure {
    Failure::usage(format!("that is more than {MOST_JOBS} jobs")).hint("split it up, or let each job do more")
}

fn too_many_values() -> Failure {
    Failure::usage(format!("that is more than {MOST_VALUES} values in all"))
        .hint("split it up, or leave out the keys that are not used")
}

pub fn check_key(key: &str) -> Result<()> {
    if key.starts_with(placeholders::OWN_PREFIX) {
        return Err(Failure::usage(format!("`{key}` cannot be a key: gpudibs fills in those that start so")));
    }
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

fn values(list: &str) -> Result<Vec<String>> {
    sweep_values::parse(list, MOST_JOBS).map_err(|fault| match fault {
        Fault::TooMany => too_many(),
        fault => Failure::usage(fault.to_string()),
    })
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
fn find(pattern: &str) -> Result<impl Iterator<Item = PathBuf> + use<>> {
    gpudibs_jobs::artifacts::matches(pattern)
        .map_err(|error| Failure::usage(format!("`{pattern}` is not a pattern: {}", error.msg)))
}
