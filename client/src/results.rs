//! Jobs' parameters and metrics as rows: one for each job, or means over several.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use gpudibs_jobs::Status;
use gpudibs_jobs::python_json::Datum;
use gpudibs_jobs::results::Results;
use gpudibs_pool::text;

use crate::failure::{Failure, Result};
use crate::job::Job;
use crate::metrics::{self, Metrics};

/// One job, or the jobs that a mean is taken over.
pub struct Row<'a> {
    pub jobs: Vec<&'a Job>,
    pub params: Vec<(String, String)>,
    pub metrics: BTreeMap<String, Figure>,
}

impl Row<'_> {
    pub fn of(job: &Job, metrics: Metrics) -> Row<'_> {
        let metrics = metrics.into_iter().map(|(key, datum)| (key, Figure::One(datum))).collect();
        Row { jobs: vec![job], params: job.spec.params.clone(), metrics }
    }
}

pub enum Figure {
    One(Datum),
    Mean { mean: f64, deviation: Option<f64>, count: usize },
}

/// Empty for a job that has no such file. An error says why its file cannot be used.
pub fn metrics_of(job: &Job, from: Option<&glob::Pattern>) -> Result<Metrics> {
    if job.is_pruned {
        return Ok(Metrics::new());
    }
    let results = job.attempts().and_then(|attempts| Ok(Results::of(&attempts)?))?;
    match metrics::find(&results.files, from)? {
        Some(file) => metrics::read(&file.path)
            .map_err(|why| Failure::failed(format!("{}: {why}", file.name.display()))),
        None if job.status() == Status::Completed && !results.missing.is_empty() => {
            Err(Failure::failed(format!("missing: {}", results.missing[0])))
        }
        None => Ok(Metrics::new()),
    }
}

pub fn means<'a>(jobs: &'a [Job], metrics: &[Metrics], over: &[String]) -> Result<Vec<Row<'a>>> {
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

/// Numbers come before text, and rows that lack the key or have NaN come last in either direction.
pub fn sort(rows: &mut Vec<Row>, typed: &str) -> Result<()> {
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

fn unknown(kind: &str, key: &str, known: BTreeSet<&str>) -> Failure {
    let failure = Failure::usage(format!("no job has the {kind} `{key}`"));
    text::nearest(key, known)
        .into_iter()
        .fold(failure, |failure, nearest| failure.hint(format!("the nearest is {nearest}")))
}
