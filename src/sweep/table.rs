//! `--table`: a CSV or TSV file with a job in each row.

use std::path::Path;
use std::rc::Rc;

use gpudibs_pool::text;

use super::{Point, check_key};
use crate::failure::Failure;
use crate::faults::Faults;

const DELIMITERS: [u8; 4] = *b"\t;|,";

pub fn read(path: &Path, faults: &mut Faults) -> Vec<Point> {
    let Some(content) = faults.note(None, text::read_exactly(path).map_err(Failure::as_usage)) else {
        return Vec::new();
    };
    let mut fault =
        |line: u64, failure| faults.add(Some(&format!("{}, line {line}", path.display())), failure);
    let content = without_announcement(&content);
    let delimiter = delimiter_of(content);
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(content.as_bytes());

    let mut keys: Option<Vec<Rc<str>>> = None;
    let mut points = Vec::new();
    for record in reader.records().flatten() {
        // The position is that of the blank lines before the row.
        let line = record.position().map_or(0, |at| {
            at.line() + content[at.byte() as usize..].bytes().take_while(|&byte| byte == b'\n').count() as u64
        });
        let cells: Vec<&str> = record.iter().map(str::trim).collect();
        if cells.iter().all(|cell| cell.is_empty()) {
            continue;
        }
        let Some(keys) = &keys else {
            for wrong in cells.iter().filter(|key| !key.is_empty()).filter_map(|key| check_key(key).err()) {
                fault(line, wrong.hint("the first row must name the columns, with no title above it"));
            }
            keys = Some(cells.into_iter().map(Rc::from).collect());
            continue;
        };
        let named = keys.iter().rposition(|key| !key.is_empty()).map_or(0, |last| last + 1);
        let is_stray =
            |(at, cell): (usize, &&str)| !cell.is_empty() && keys.get(at).is_none_or(|key| key.is_empty());
        if cells.len() < named || cells.iter().enumerate().any(is_stray) {
            let why = format!(
                "the row has {} values, which do not line up with the {named} columns that the header names",
                cells.len()
            );
            fault(
                line,
                Failure::usage(why).hint(
                    "name every column in the first row, and quote a value that has the delimiter in it",
                ),
            );
        } else if cells.iter().any(|cell| cell.contains('\n')) {
            fault(
                line,
                Failure::usage("a value runs over several lines").hint("look for a quote that is not closed"),
            );
        } else if cells.iter().zip(keys).all(|(cell, key)| *cell == &**key) {
            fault(line, Failure::usage("the header is repeated"));
        } else {
            points.push(
                keys.iter()
                    .zip(cells)
                    .filter(|(key, _)| !key.is_empty())
                    .map(|(key, cell)| (key.clone(), cell.into()))
                    .collect(),
            );
        }
    }
    if points.is_empty() {
        faults.add(
            None,
            Failure::usage(format!(
                "{} has no job in it: it needs a header, and a row for each",
                path.display()
            )),
        );
    }
    points
}

/// A spreadsheet may announce its delimiter in a line of its own. The line stays, empty.
pub fn without_announcement(content: &str) -> &str {
    content.find('\n').filter(|_| content.starts_with("sep=")).map_or(content, |end| &content[end..])
}

/// No key has a delimiter in it, so the header shows which one this is.
pub fn delimiter_of(content: &str) -> u8 {
    let header = content.lines().find(|line| line.contains(char::is_alphanumeric)).unwrap_or_default();
    DELIMITERS.into_iter().find(|&delimiter| header.as_bytes().contains(&delimiter)).unwrap_or(b',')
}
