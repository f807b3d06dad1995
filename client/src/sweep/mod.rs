//! `--sweep`, `--each` and `--table`, and the grid that they make together.

pub mod fields;
mod limits;
mod odd_rows;
pub mod table;

pub use limits::{MOST_JOBS, check_key, too_many};

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gpudibs_jobs::placeholders::Point;
use gpudibs_jobs::sweep_values::{self, Fault};
use gpudibs_pool::variables;

use self::limits::{MOST_VALUES, too_many_values};
use crate::failure::{Failure, Result};
use crate::faults::Faults;
use crate::paths::expand_home;

/// Each field is the option of `gpudibs submit` that has its name.
#[derive(Clone, Default)]
pub struct SweepOptions {
    pub sweep: Vec<String>,
    pub each: Vec<String>,
    pub table: Vec<PathBuf>,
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
