//! `gpudibs results`

use std::collections::BTreeMap;

use std::collections::BTreeSet;

use gpudibs_client::failure::Result;
use gpudibs_client::metrics::Metrics;
use gpudibs_client::results::{Figure, Row, means, metrics_of, sort};
use gpudibs_client::select;
use gpudibs_client::selection::Reading;
use gpudibs_jobs::JobId;
use gpudibs_jobs::Status;
use gpudibs_jobs::python_json::Datum;
use gpudibs_policy::count;
use gpudibs_pool::{account, parallel_map};
use schemars::JsonSchema;
use serde::Serialize;

use crate::options::SelectionArgs;
use crate::output;
use crate::render::table::{Table, cell};
use crate::session::Session;

#[derive(clap::Args)]
#[command(mut_arg("jobs", |jobs| jobs.required_unless_present(clap::builder::Resettable::Reset)))]
pub struct Args {
    #[command(flatten)]
    selection: SelectionArgs,
    /// The JSON, JSON Lines or CSV file among each job's results [default: metrics.json, .jsonl or .csv]
    #[arg(long, value_name = "FILE")]
    from: Option<glob::Pattern>,
    /// Order the rows by this parameter or metric; with a - before it, the largest first
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    sort: Option<String>,
    /// Give mean, deviation and count over the completed jobs that differ only in this parameter
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    mean_over: Vec<String>,
    /// Print CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

pub fn run(session: &Session, args: &Args) -> Result<u8> {
    let jobs = match args.selection.get().is_empty() {
        true => select::history(session, Some(&account::my_name()))?
            .into_iter()
            .filter(|job| !job.is_withdrawn())
            .collect(),
        false => args.selection.get().resolve(session, Reading::WholeSweep)?.jobs,
    };
    let metrics = parallel_map(&jobs, |job| {
        metrics_of(job, args.from.as_ref())
            .inspect_err(|why| output::warn(format!("{}: {why}", job.label())))
            .unwrap_or_default()
    });
    let pruned = jobs.iter().filter(|job| job.is_pruned).count();
    if pruned > 0 {
        output::warn(format!(
            "no metrics for {}, which `prune` has deleted; a harvest may have them",
            count(pruned, "job")
        ));
    } else if !jobs.is_empty() && metrics.iter().all(Metrics::is_empty) {
        let file = args.from.as_ref().map_or("metrics.json", glob::Pattern::as_str);
        output::hint(&format!(
            "no job has metrics: have it write {file} into $GPUDIBS_OUTPUT, or name that file with --artifact"
        ));
    }
    let mut rows = match args.mean_over.is_empty() {
        true => jobs.iter().zip(metrics).map(|(job, metrics)| Row::of(job, metrics)).collect(),
        false => means(&jobs, &metrics, &args.mean_over)?,
    };
    args.sort.iter().try_for_each(|key| sort(&mut rows, key))?;

    let is_mean = !args.mean_over.is_empty();
    if session.json {
        return output::json(&object(&rows, is_mean)).map(|()| 0);
    }
    let cells = cells(&rows, is_mean, args.csv);
    if args.csv {
        return output::csv(&cells).map(|()| 0);
    }
    let mut table = Table::default();
    table.row(cells[0].iter().map(|title| crate::render::table::styled(output::FAINT, title)));
    cells[1..]
        .iter()
        .for_each(|row| table.row(row.iter().map(|text| cell(if text.is_empty() { "-" } else { text }))));
    table.print().map(|()| 0)
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ResultsObject<'a> {
    Jobs(Vec<JobRow<'a>>),
    /// With `--mean-over`.
    Groups(Vec<GroupRow<'a>>),
}

#[derive(Serialize, JsonSchema)]
pub struct JobRow<'a> {
    job_id: &'a JobId,
    status: Status,
    #[serde(flatten)]
    values: RowValues<'a>,
}

#[derive(Serialize, JsonSchema)]
pub struct GroupRow<'a> {
    job_ids: Vec<&'a JobId>,
    #[serde(flatten)]
    values: RowValues<'a>,
}

#[derive(Serialize, JsonSchema)]
struct RowValues<'a> {
    params: BTreeMap<&'a str, &'a str>,
    metrics: BTreeMap<&'a str, Metric>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Metric {
    Whole(i64),
    Number(Number),
    Truth(bool),
    Text(Option<String>),
    Mean { mean: Number, std: Option<Number>, count: usize },
}

/// JSON has no NaN and no infinity, so those go as the words that Python's `float` reads.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Number {
    Finite(f64),
    Word(&'static str),
}

impl Number {
    fn of(number: f64) -> Number {
        match number {
            _ if number.is_nan() => Number::Word("NaN"),
            _ if number.is_infinite() => Number::Word(if number > 0.0 { "Infinity" } else { "-Infinity" }),
            _ => Number::Finite(number),
        }
    }
}

impl Metric {
    fn of(figure: &Figure) -> Metric {
        match figure {
            Figure::Mean { mean, deviation, count } => {
                Metric::Mean { mean: Number::of(*mean), std: deviation.map(Number::of), count: *count }
            }
            Figure::One(datum @ Datum::Number(text)) => {
                let as_fraction = |_| Metric::Number(Number::of(datum.number().unwrap_or(f64::NAN)));
                text.parse().map_or_else(as_fraction, Metric::Whole)
            }
            Figure::One(Datum::Truth(truth)) => Metric::Truth(*truth),
            Figure::One(datum) => Metric::Text(datum.spelling()),
        }
    }
}

fn object<'a>(rows: &'a [Row], is_mean: bool) -> ResultsObject<'a> {
    let values = |row: &'a Row| RowValues {
        params: row.params.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect(),
        metrics: row.metrics.iter().map(|(key, figure)| (key.as_str(), Metric::of(figure))).collect(),
    };
    let group = |row: &'a Row| GroupRow {
        job_ids: row.jobs.iter().map(|job| job.id()).collect(),
        values: values(row),
    };
    let job =
        |row: &'a Row| JobRow { job_id: row.jobs[0].id(), status: row.jobs[0].status(), values: values(row) };
    match is_mean {
        true => ResultsObject::Groups(rows.iter().map(group).collect()),
        false => ResultsObject::Jobs(rows.iter().map(job).collect()),
    }
}

/// The header, and then each row. CSV has whole ids, all digits, and a column for each part of a mean.
fn cells(rows: &[Row], is_mean: bool, is_csv: bool) -> Vec<Vec<String>> {
    let mut seen = BTreeSet::new();
    let params = Vec::from_iter(
        rows.iter().flat_map(|row| &row.params).map(|(key, _)| key).filter(|key| seen.insert(*key)),
    );
    let metrics = BTreeSet::from_iter(rows.iter().flat_map(|row| row.metrics.keys()));
    let [first, state] = if is_mean { ["name", "completed"] } else { ["job_id", "status"] }.map(String::from);
    let parts: &[&str] = if is_mean && is_csv { &[".mean", ".std", ".count"] } else { &[""] };
    let title = |key: &String| {
        if seen.contains(key) || [&first, &state].contains(&key) {
            format!("metrics.{key}")
        } else {
            key.clone()
        }
    };
    let titles = metrics.iter().flat_map(|key| parts.iter().map(move |part| format!("{}{part}", title(key))));
    let header = [first.clone()]
        .into_iter()
        .chain(params.iter().map(|key| key.to_string()))
        .chain([state.clone()])
        .chain(titles)
        .collect();

    let figure = |figure: Option<&Figure>| match figure {
        Some(Figure::Mean { mean, deviation, count }) if is_csv => {
            vec![mean.to_string(), deviation.map(|it| it.to_string()).unwrap_or_default(), count.to_string()]
        }
        Some(Figure::Mean { mean, deviation: Some(deviation), count }) => {
            vec![format!("{} ± {} (n={count})", rounded(*mean), rounded(*deviation))]
        }
        Some(Figure::Mean { mean, count, .. }) => vec![format!("{} (n={count})", rounded(*mean))],
        Some(Figure::One(datum @ Datum::Number(text))) if !is_csv && text.len() > 8 && text.contains('.') => {
            Vec::from_iter(datum.number().map(rounded))
        }
        Some(Figure::One(datum)) => vec![datum.spelling().unwrap_or_default()],
        None => vec![String::new(); parts.len()],
    };
    let row = |row: &Row| {
        let (job, completed) =
            (row.jobs[0], row.jobs.iter().filter(|job| job.status() == Status::Completed).count());
        let (first, state) = match is_mean {
            true => (job.sweep().unwrap_or(&job.spec.job_name), format!("{completed} of {}", row.jobs.len())),
            false => (if is_csv { job.id().as_str() } else { job.id().short() }, job.status().to_string()),
        };
        let param = |key: &&String| {
            row.params
                .iter()
                .find(|(name, _)| name == *key)
                .map(|(_, value)| value.clone())
                .unwrap_or_default()
        };
        let figures = metrics.iter().flat_map(|key| figure(row.metrics.get(*key)));
        [first.to_owned()].into_iter().chain(params.iter().map(param)).chain([state]).chain(figures).collect()
    };
    [header].into_iter().chain(rows.iter().map(row)).collect()
}

/// To six significant digits.
fn rounded(number: f64) -> String {
    let rounded: f64 = format!("{number:.5e}").parse().unwrap_or(number);
    if rounded == 0.0 || (1e-4..1e9).contains(&rounded.abs()) {
        rounded.to_string()
    } else {
        format!("{rounded:e}")
    }
}
