//! `--table`: a CSV or TSV file with a job in each row.

use std::path::Path;
use std::rc::Rc;

use gpudibs_jobs::placeholders::Point;
use gpudibs_pool::text;

use super::limits::{MOST_JOBS, MOST_VALUES, check_key, too_many, too_many_values};
use super::odd_rows;
use crate::failure::Failure;
use crate::faults::Faults;

const DELIMITERS: [u8; 4] = *b"\t;|,";

const MOST_COLUMNS: usize = 1000;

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
    let (mut points, mut lines): (Vec<Point>, Vec<u64>) = Default::default();
    if let Some(at) = content
        .lines()
        .position(|line| line.bytes().filter(|&byte| byte == delimiter).count() > 100 * MOST_COLUMNS)
    {
        fault(at as u64 + 1, too_wide());
        return Vec::new();
    }
    let mut rows = 0;
    for record in reader.records().flatten() {
        // The position is that of the blank lines before the row.
        let line = record.position().map_or(0, |at| {
            at.line() + content[at.byte() as usize..].bytes().take_while(|&byte| byte == b'\n').count() as u64
        });
        let cells: Vec<&str> = record.iter().map(str::trim).collect();
        if cells.iter().all(|cell| cell.is_empty())
            || is_comment(cells[0], keys.as_deref())
            || is_rule(&cells)
        {
            continue;
        }
        rows += 1;
        let excess = match () {
            _ if cells.iter().rposition(|cell| !cell.is_empty()) >= Some(MOST_COLUMNS) => Some(too_wide()),
            _ if rows > MOST_JOBS + 1 => Some(too_many()),
            _ => (rows * keys.as_ref().map_or(0, |keys| keys.iter().filter(|key| !key.is_empty()).count())
                > MOST_VALUES)
                .then(too_many_values),
        };
        if let Some(excess) = excess {
            fault(line, excess);
            return Vec::new();
        }
        let Some(keys) = &keys else {
            for wrong in cells.iter().filter(|key| !key.is_empty()).filter_map(|key| check_key(key).err()) {
                fault(line, wrong.hint("the first row must name the columns, with no title above it"));
            }
            keys = Some(cells.into_iter().map(Rc::from).collect());
            continue;
        };
        let named = keys.iter().rposition(|key| !key.is_empty()).map_or(0, |last| last + 1);
        let is_stray = |(at, cell): (usize, &&str)| {
            // pandas numbers its rows in a first column without a name.
            let is_index = at == 0 && cell.parse::<u64>().is_ok();
            !cell.is_empty() && !is_index && keys.get(at).is_none_or(|key| key.is_empty())
        };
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
        } else if let Some(cell) = cells.iter().find(|cell| has_decimal_comma(cell, delimiter)) {
            fault(line, Failure::usage(format!("`{cell}` seems to have a decimal comma")).hint("save numbers with a decimal point and no thousands separator, and put a list into brackets"));
        } else {
            lines.push(line);
            points.push(
                keys.iter()
                    .zip(cells)
                    .filter(|(key, _)| !key.is_empty())
                    .map(|(key, cell)| (key.clone(), cell.into()))
                    .collect(),
            );
        }
    }
    if let Some((at, why)) = odd_rows::find(&points) {
        fault(
            lines[at],
            Failure::usage(format!("this row seems to be no job: {why}"))
                .hint("delete it, or put a # before it"),
        );
    }
    let mut empty = points
        .iter()
        .zip(&lines)
        .filter_map(|(point, line)| Some((&point.iter().find(|(_, value)| value.is_empty())?.0, line)));
    if let Some((key, line)) = empty.next() {
        let more = Some(empty.count()).filter(|&more| more > 0).map(|more| {
            format!(
                ", and {} an empty value too",
                if more == 1 { "1 more row has".into() } else { format!("{more} more rows have") }
            )
        });
        faults.warn(format!(
            "{}, line {line}: the value of {key} is empty{}",
            path.display(),
            more.unwrap_or_default()
        ));
    }
    if rows < 2 {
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

fn too_wide() -> Failure {
    Failure::usage(format!("a table may have {MOST_COLUMNS} columns at most"))
}

/// In a column of colours, `#ff0000` is a value.
fn is_comment(first_cell: &str, keys: Option<&[Rc<str>]>) -> bool {
    first_cell.starts_with('#')
        && !keys
            .is_some_and(|keys| ["color", "colour"].iter().any(|word| keys[0].to_lowercase().contains(word)))
}

/// The line under the header of a Markdown table.
fn is_rule(cells: &[&str]) -> bool {
    cells.iter().all(|cell| cell.bytes().all(|byte| b"-:".contains(&byte)))
        && cells.iter().any(|cell| cell.len() >= 3)
}

/// Spreadsheets that write a decimal comma separate by semicolons. Elsewhere `1,2` is more likely a list.
fn has_decimal_comma(cell: &str, delimiter: u8) -> bool {
    let Some((whole, fraction)) = cell.trim_start_matches('-').split_once(',') else { return false };
    let is_number = whole.replace('.', "").parse::<u64>().is_ok()
        && fraction.starts_with(|c: char| c.is_ascii_digit())
        && format!("0.{fraction}").parse::<f64>().is_ok();
    is_number && (delimiter == b';' || (whole == "0" && fraction.len() > 1))
}

/// A spreadsheet may announce its delimiter in a line of its own. The line stays, empty.
pub fn without_announcement(content: &str) -> &str {
    content.find('\n').filter(|_| content.starts_with("sep=")).map_or(content, |end| &content[end..])
}

/// No key has a delimiter in it, so the header shows which one this is.
pub fn delimiter_of(content: &str) -> u8 {
    let header = content
        .lines()
        .find(|line| line.contains(char::is_alphanumeric) && !line.starts_with('#'))
        .unwrap_or_default();
    DELIMITERS.into_iter().find(|&delimiter| header.as_bytes().contains(&delimiter)).unwrap_or(b',')
}
