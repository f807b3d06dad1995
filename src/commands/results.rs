//! `gpudibs results`

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use gpudibs_jobs::Status;
use gpudibs_jobs::python_json::Datum;
use gpudibs_jobs::results::Results;
use gpudibs_policy::count;
use gpudibs_pool::{account, side_by_side, text};
use serde_json::{Map, Value, json};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::metrics::{self, Metrics};
use crate::selection::{Reading, Selection};
use crate::table::{Table, cell};
use crate::{output, select};

#[derive(clap::Args)]
#[command(mut_arg("jobs", |jobs| jobs.required_unless_present(clap::builder::Resettable::Reset)))]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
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

/// One job, or the jobs that a mean is taken over.
struct Row<'a> {
    jobs: Vec<&'a Job>,
    params: Vec<(String, String)>,
    metrics: BTreeMap<String, Figure>,
}

impl Row<'_> {
    fn of(job: &Job, metrics: Metrics) -> Row<'_> {
        let metrics = metrics.into_iter().map(|(key, datum)| (key, Figure::One(datum))).collect();
        Row { jobs: vec![job], params: job.spec.params.clone(), metrics }
    }
}

enum Figure {
    One(Datum),
    Mean { mean: f64, deviation: Option<f64>, count: usize },
}

pub fn run(context: &Context, args: &Args) -> Result<u8> {
    let jobs = match args.selection.is_empty() {
        true => select::history(context, Some(&account::my_name()))?
            .into_iter()
            .filter(|job| !job.is_withdrawn())
            .collect(),
        false => args.selection.resolve(context, Reading::WholeSweep)?.jobs,
    };
    let metrics = side_by_side(&jobs, |job| {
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
    if context.json {
        let objects = Vec::from_iter(rows.iter().map(|row| object(row, is_mean)));
        let name = if is_mean { "groups" } else { "jobs" };
        return output::json(&json!({ name: objects })).map(|()| 0);
    }
    let cells = cells(&rows, is_mean, args.csv);
    if args.csv {
        return output::csv(&cells).map(|()| 0);
    }
    let mut table = Table::default();
    table.row(cells[0].iter().map(|title| crate::table::styled(output::FAINT, title)));
    cells[1..]
        .iter()
        .for_each(|row| table.row(row.iter().map(|text| cell(if text.is_empty() { "-" } else { text }))));
    table.print().map(|()| 0)
}

/// Empty for a job that has no such file. An error says why its file cannot be used.
fn metrics_of(job: &Job, from: Option<&glob::Pattern>) -> Result<Metrics, String> {
    if job.is_pruned {
        return Ok(Metrics::new());
    }
    let results =
        job.attempts().and_then(|attempts| Ok(Results::of(&attempts)?)).map_err(|failure| failure.message)?;
    match metrics::find(&results.files, from)? {
        Some(file) => metrics::read(&file.path).map_err(|why| format!("{}: {why}", file.name.display())),
        None if job.status() == Status::Completed && !results.missing.is_empty() => {
            Err(format!("missing: {}", results.missing[0]))
        }
        None => Ok(Metrics::new()),
    }
}

fn means<'a>(jobs: &'a [Job], metrics: &[Metrics], over: &[String]) -> Result<Vec<Row<'a>>> {
    let keys = BTreeSet::from_iter(jobs.iter().flat_map(|job| &job.spec.params).map(|(key, _)| key.as_str()));
    if let Some(key) = over.iter().find(|key| !keys.contains(key.as_str())) {
        return Err(unknown("parameter", key, keys));
    }
    // Jobs of two sweeps may differ in anything that is no parameter.
    let (mut groups, mut places) = (Vec::<(Row, Vec<&Metrics>)>::new(), BTreeMap::new());
    for (job, metrics) in jobs.iter().zip(metrics) {
        let params = Vec::from_iter(job.spec.params.iter().filter(|(key, _)| !over.contains(key)).cloned());
        let sweep =
            (job.spec.batch.as_ref().map(|batch| &batch.id), job.sweep().unwrap_or(job.id().as_str()));
        let at = *places.entry((sweep, params.clone())).or_insert(groups.len());
        if at == groups.len() {
            groups.push((Row { jobs: Vec::new(), params, metrics: BTreeMap::new() }, Vec::new()));
        }
        groups[at].0.jobs.push(job);
        groups[at].1.extend((job.status() == Status::Completed).then_some(metrics));
    }
    let summed = |(row, members): (Row<'a>, Vec<&Metrics>)| {
        let mut values = BTreeMap::<String, Vec<f64>>::new();
        for (key, number) in
            members.into_iter().flatten().filter_map(|(key, datum)| Some((key, datum.number()?)))
        {
            values.entry(key.clone()).or_default().push(number);
        }
        Row {
            metrics: values.into_iter().map(|(key, values)| (key, Figure::mean_of(&values))).collect(),
            ..row
        }
    };
    Ok(groups.into_iter().map(summed).collect())
}

impl Figure {
    /// With the sample's standard deviation, which one value does not have.
    fn mean_of(values: &[f64]) -> Figure {
        let (count, mean) = (values.len(), values.iter().sum::<f64>() / values.len() as f64);
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Figure::Mean { mean, deviation: (count > 1).then(|| (squares / (count - 1) as f64).sqrt()), count }
    }

    fn text(&self) -> Option<String> {
        match self {
            Figure::One(datum) => datum.spelling(),
            Figure::Mean { mean, .. } => Some(mean.to_string()),
        }
    }
}

/// Numbers come before text, and rows that lack the key or have NaN come last in either direction.
fn sort(rows: &mut Vec<Row>, typed: &str) -> Result<()> {
    let (key, is_descending) = typed.strip_prefix('-').map_or((typed, false), |key| (key, true));
    let keys = BTreeSet::from_iter(
        rows.iter()
            .flat_map(|row| row.params.iter().map(|(key, _)| key).chain(row.metrics.keys()))
            .map(String::as_str),
    );
    if !keys.contains(key) && rows.iter().any(|row| !row.metrics.is_empty()) {
        return Err(unknown("parameter or metric", key, keys));
    }
    let value = |row: &Row| {
        let param = || row.params.iter().find(|(name, _)| name == key).map(|(_, value)| value.clone());
        let text = row.metrics.get(key).and_then(Figure::text).or_else(param)?;
        Some((text.parse::<f64>().ok(), text)).filter(|(number, _)| !number.is_some_and(f64::is_nan))
    };
    let mut keyed = Vec::from_iter(rows.drain(..).map(|row| (value(&row), row)));
    keyed.sort_by(|(a, _), (b, _)| {
        let (Some(a), Some(b)) = (a, b) else { return a.is_none().cmp(&b.is_none()) };
        let order = match (a.0, b.0) {
            (Some(a), Some(b)) => a.total_cmp(&b),
            (None, None) => a.1.cmp(&b.1),
            (number, _) => return if number.is_some() { Ordering::Less } else { Ordering::Greater },
        };
        if is_descending { order.reverse() } else { order }
    });
    rows.extend(keyed.into_iter().map(|(_, row)| row));
    Ok(())
}

fn unknown(kind: &str, key: &str, known: BTreeSet<&str>) -> Failure {
    let failure = Failure::usage(format!("no job has the {kind} `{key}`"));
    text::nearest(key, known)
        .into_iter()
        .fold(failure, |failure, nearest| failure.hint(format!("the nearest is {nearest}")))
}

fn object(row: &Row, is_mean: bool) -> Value {
    // JSON has no such numbers, so they go as the words that Python's `float` reads.
    let number = |number: f64| match number {
        _ if number.is_nan() => json!("NaN"),
        _ if number.is_infinite() => json!(if number > 0.0 { "Infinity" } else { "-Infinity" }),
        _ => json!(number),
    };
    let figure = |figure: &Figure| match figure {
        Figure::Mean { mean, deviation, count } => {
            json!({"mean": number(*mean), "std": deviation.map(number), "count": count})
        }
        Figure::One(datum @ Datum::Number(text)) => {
            text.parse::<i64>().ok().map(Value::from).or(datum.number().map(number)).into()
        }
        Figure::One(Datum::Truth(truth)) => json!(truth),
        Figure::One(datum) => json!(datum.spelling()),
    };
    let params: Map<_, _> = row.params.iter().map(|(key, value)| (key.clone(), json!(value))).collect();
    let metrics: Map<_, _> = row.metrics.iter().map(|(key, it)| (key.clone(), figure(it))).collect();
    match is_mean {
        true => {
            json!({"job_ids": Vec::from_iter(row.jobs.iter().map(|job| job.id())), "params": params, "metrics": metrics})
        }
        false => {
            json!({"job_id": row.jobs[0].id(), "status": row.jobs[0].status(), "params": params, "metrics": metrics})
        }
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
