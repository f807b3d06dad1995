//! Finding a job's file of metrics among its results, and reading the last record in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use gpudibs_jobs::python_json::{self, Datum};
use gpudibs_jobs::results::{ResultFile, Standing};
use gpudibs_policy::InvalidValue;
use gpudibs_pool::text;

const USUAL_NAMES: [&str; 3] = ["metrics.json", "metrics.jsonl", "metrics.csv"];
/// The most that is read of a JSON file, and of each end of a file of records.
const MOST_READ: u64 = 16 << 20;
/// A longer list is a curve or a matrix, and gets no columns.
const LONGEST_LIST: usize = 16;

/// By their keys, with dots between those that are nested. None is a list, or has fields.
pub type Metrics = BTreeMap<String, Datum>;

/// The file that `from` names, by its name or the end of its path, or else the first of the usual ones. Of several,
/// the one that lies least deep.
pub fn find<'a>(
    results: &'a [ResultFile],
    from: Option<&glob::Pattern>,
) -> Result<Option<&'a ResultFile>, InvalidValue> {
    let rank = |file: &ResultFile| {
        let parts = Vec::from_iter(&file.name);
        let kind = match from {
            Some(pattern) => (0..parts.len())
                .any(|at| pattern.matches_path(&std::path::PathBuf::from_iter(&parts[at..])))
                .then_some(0),
            None => USUAL_NAMES.iter().position(|name| file.name.ends_with(name)),
        };
        Some((kind?, parts.len())).filter(|_| file.standing == Standing::Current)
    };
    let Some(best) = results.iter().filter_map(rank).min() else { return Ok(None) };
    let found = Vec::from_iter(results.iter().filter(|file| rank(file) == Some(best)));
    match found.iter().find(|other| !gpudibs_pool::folders::are_copies(&other.about, &found[0].about)) {
        Some(other) => Err(format!(
            "it has both {} and {}; name one with --from",
            found[0].name.display(),
            other.name.display()
        )
        .into()),
        None => Ok(Some(found[0])),
    }
}

pub fn read(path: &Path) -> Result<Metrics, InvalidValue> {
    let (start, end) = both_ends(path).map_err(|error| error.to_string())?;
    let record = match path.extension().and_then(|ending| ending.to_str()) {
        Some("csv" | "tsv") => last_row(&start, end.as_deref())?,
        _ => last_json_record(&start, end.as_deref())?,
    };
    let mut metrics = Metrics::new();
    flatten("", record, &mut metrics);
    Ok(metrics)
}

/// The start of the file, and if that is not all of it, the whole lines at its end.
fn both_ends(path: &Path) -> std::io::Result<(String, Option<String>)> {
    let (mut file, mut start, mut end) = (File::open(path)?, Vec::new(), Vec::new());
    file.by_ref().take(MOST_READ).read_to_end(&mut start)?;
    if file.metadata()?.len() <= MOST_READ {
        return Ok((text::decode(&start), None));
    }
    file.seek(SeekFrom::End(-(MOST_READ as i64)))?;
    file.read_to_end(&mut end)?;
    Ok((text::decode(&start), text::decode(&end).split_once('\n').map(|(_, lines)| lines.into())))
}

fn last_json_record(start: &str, end: Option<&str>) -> Result<Datum, InvalidValue> {
    let is_record =
        |line: &str| python_json::parse(line).ok().filter(|datum| matches!(datum, Datum::Fields(_)));
    let has_lines = start.lines().find(|line| !line.trim().is_empty()).and_then(is_record).is_some();
    let record = match end {
        // A job that was killed may have left half a line.
        _ if has_lines => end
            .unwrap_or(start)
            .lines()
            .rev()
            .filter(|line| !line.trim().is_empty())
            .take(2)
            .find_map(is_record),
        Some(_) => return Err(format!("it is larger than {} MB", MOST_READ >> 20).into()),
        None => match python_json::parse(start)? {
            Datum::List(mut records) => records.pop(),
            record => Some(record),
        },
    };
    record
        .filter(|record| matches!(record, Datum::Fields(_)))
        .ok_or("it does not end in a record with named values".into())
}

fn last_row(start: &str, end: Option<&str>) -> Result<Datum, InvalidValue> {
    let start = crate::sweep::table::without_announcement(start);
    let delimiter = crate::sweep::table::delimiter_of(start);
    let rows = |text: &'_ str| {
        let mut reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .delimiter(delimiter)
            .from_reader(std::io::Cursor::new(text.to_owned()));
        Vec::from_iter(reader.records().flatten().filter(|row| row.iter().any(|cell| !cell.is_empty())))
    };
    let mut first = rows(start).into_iter();
    let header = first.next().ok_or("it is empty")?;
    let mut records = end.map_or_else(|| first.collect(), rows).into_iter().rev().take(2).peekable();
    if records.peek().is_some_and(|row| row.len() > header.len()) {
        return Err("its last row has more values than its first row has names".into());
    }
    let last = records.find(|row| row.len() == header.len()).ok_or("it has no whole row under its header")?;
    let datum = |cell: &str| {
        if cell.parse::<f64>().is_ok() { Datum::Number(cell.into()) } else { Datum::Text(cell.into()) }
    };
    let cells = header.iter().zip(&last).filter(|(key, cell)| !key.is_empty() && !cell.is_empty());
    Ok(Datum::Fields(cells.map(|(key, cell)| (key.into(), datum(cell))).collect()))
}

fn flatten(key: &str, datum: Datum, metrics: &mut Metrics) {
    let mut inner = |part: &str, datum| {
        flatten(&if key.is_empty() { part.into() } else { format!("{key}.{part}") }, datum, metrics)
    };
    match datum {
        Datum::Fields(fields) => fields.into_iter().for_each(|(name, datum)| inner(&name, datum)),
        Datum::List(items) if items.len() > LONGEST_LIST => {}
        Datum::List(items) => {
            items.into_iter().enumerate().for_each(|(at, datum)| inner(&at.to_string(), datum))
        }
        value => drop(metrics.insert(key.into(), value)),
    }
}
