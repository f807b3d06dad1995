//! From a sweep or a job file to a batch's jobs.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use gpudibs_jobs::Batch;
use gpudibs_jobs::placeholders::Point;

use super::planned::PlannedJob;
use super::{job_file, job_lines, lints};
use crate::client::Client;
use crate::context::Context;
use crate::defaults::{Defaults, Purpose};
use crate::failure::{Failure, Result};
use crate::faults::Faults;
use crate::request::{BatchOptions, JobRequest};
use crate::{select, sweep};

pub struct BatchPlan {
    pub name: String,
    pub(super) id: String,
    pub(super) options: BatchOptions,
    /// For a job file with a path: the id of the batch that is known by that path.
    pub(super) source: Option<String>,
    pub(super) jobs: Vec<PlannedJob>,
    /// The mistakes in the job file. They are reported together with those that later checks find.
    pub(super) faults: Faults,
}

impl BatchPlan {
    pub fn of_sweep(context: &Context, request: &JobRequest) -> Result<BatchPlan> {
        let mut faults = Faults::default();
        let points = sweep::points(&request.sweep, &mut faults, None, sweep::MOST_JOBS);
        faults.report(context)?;
        lints::check(request, &points)?;
        lints::warnings(request, &points).iter().for_each(|warning| context.warn(warning));

        let shared = Rc::new(request.clone());
        BatchPlan::of_jobs(request, points.into_iter().map(|point| (shared.clone(), point)))
    }

    /// A sweep whose jobs are [lines of JSON](job_lines). `label` is what to call the text.
    pub fn of_job_lines(request: &JobRequest, text: &str, label: &str) -> Result<BatchPlan> {
        let job = |(point, input)| (Rc::new(JobRequest { input, ..request.clone() }), point);
        BatchPlan::of_jobs(request, job_lines::read(text, label)?.into_iter().map(job))
    }

    /// Has the jobs join the batch of one of the user's jobs, in place of a new one.
    pub fn join(&mut self, context: &Context, word: &str) -> Result<()> {
        let job = select::job_or_sweep(context, word)?.into_iter().find(|job| job.attempt.is_mine());
        let batch = job
            .and_then(|job| job.spec.batch)
            .ok_or_else(|| Failure::usage(format!("`{word}` is in no batch of yours")))?;
        (self.id, self.name) = (batch.id, batch.name);
        Ok(())
    }

    fn of_jobs(
        request: &JobRequest,
        jobs: impl Iterator<Item = (Rc<JobRequest>, Point)>,
    ) -> Result<BatchPlan> {
        let after = Rc::<[_]>::from([]);
        // Under a key the jobs have names in their batch, as those of a job file have, so each is submitted once.
        let mut repeats = HashMap::<String, usize>::new();
        let mut identity = |point: &Point| {
            let values = String::from_iter(point.iter().map(|(key, value)| format!("{key}={value}\0")));
            let count = repeats.entry(values.clone()).and_modify(|count| *count += 1).or_default();
            (format!("{values} {count}"), String::new())
        };
        let job = |(own, point)| PlannedJob {
            identity: request.key.as_ref().map(|_| identity(&point)),
            request: own,
            point,
            origin: None,
            after: after.clone(),
            entry: None,
        };
        Ok(BatchPlan {
            name: request.batch.batch.clone().map_or_else(|| request.sweep_name(), Ok)?,
            id: request
                .key
                .as_ref()
                .map_or_else(Batch::new_id, |key| Batch::id_for(format!("key {key}").as_bytes())),
            options: request.batch.clone(),
            source: None,
            jobs: jobs.map(job).collect(),
            faults: Faults::default(),
        })
    }

    /// `path` is where the text is from, or `None` for standard input. `options` win over those in the text.
    pub fn of_job_file(
        client: &Client,
        text: &str,
        path: Option<&Path>,
        options: BatchOptions,
    ) -> Result<BatchPlan> {
        let mut faults = Faults::default();
        let mut file = job_file::read(
            text,
            &path.map_or("standard input".into(), |path| path.display().to_string()),
            &mut faults,
        )?;
        add_defaults(client, &mut file.planned)?;
        let of_defaults = file.planned.first().map(|job| job.request.batch.clone()).unwrap_or_default();
        let options = options.or(file.batch).or(of_defaults);
        let source = path.map(|path| {
            Batch::id_for(path.canonicalize().unwrap_or_else(|_| path.into()).as_os_str().as_encoded_bytes())
        });
        let (id, name) = match (&options.batch, path.zip(source.clone())) {
            (Some(name), _) => (Batch::id_for_name(name), name.clone()),
            (None, Some((path, id))) => (id, path.file_stem().unwrap_or_default().to_string_lossy().into()),
            // Piped text has no path to be recognised by, so each run makes a new batch.
            (None, None) => (Batch::new_id(), "stdin".into()),
        };
        Ok(BatchPlan { name, id, options, source, jobs: file.planned, faults })
    }
}

/// The jobs of one entry lie next to each other, and share their request.
fn add_defaults(client: &Client, jobs: &mut [PlannedJob]) -> Result<()> {
    let mut defaults = Defaults::new(client);
    for entry in jobs.chunk_by_mut(|a, b| Rc::ptr_eq(&a.request, &b.request)) {
        let mut request = JobRequest::clone(&entry[0].request);
        defaults.apply(&mut request, Purpose::Listed)?;
        let request = Rc::new(request);
        entry.iter_mut().for_each(|job| job.request = request.clone());
    }
    Ok(())
}
