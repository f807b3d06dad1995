//! A script for Slurm as a source of a request's values.

use std::path::Path;
use std::sync::Arc;

use gpudibs_jobs::slurm_script::{ARRAY_KEY, TaskArray};
use gpudibs_jobs::sweep_values;
use gpudibs_pool::text;

use crate::backend::Feature;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::option_file::Settings;
use crate::paths::absolute;
use crate::request::{JobRequest, ScriptAsRead, variable_names};
use crate::slurm_script::{Target, Translation, translate, unset_variables};
use crate::sweep::MOST_JOBS;

/// Slurm's own limit.
const LARGEST_SCRIPT: usize = 4 << 20;

/// Reads the script into the request, and returns the options that its `#SBATCH` lines stand for.
pub fn read(client: &Client, path: &Path, request: &mut JobRequest) -> Result<Settings> {
    let (label, text) = (path.display().to_string(), text::read_exactly(path).map_err(Failure::as_usage)?);
    if text.trim().is_empty() || text.len() > LARGEST_SCRIPT {
        return Err(Failure::usage(format!("{label} is empty, or larger than 4 MB")));
    }
    let hosts = Vec::from_iter(client.pool.settings.hosts.iter().map(|host| host.name.as_str()));
    let is_slurm = client.backend.require(Feature::SlurmOptions).is_ok();
    let target = if is_slurm { Target::Slurm } else { Target::Hosts(&hosts) };
    let Translation { settings, mut terms, indices, ignored } = translate(&text, &label, &target)?;
    if !ignored.is_empty() {
        client.note(format!("these lines of {label} have no meaning here:"));
        ignored.iter().for_each(|(line, what)| client.note(format!("  line {line}: {what}")));
    }
    let axis = format!("{ARRAY_KEY}=");
    match request.sweep.sweep.iter().find_map(|given| given.strip_prefix(&axis)) {
        Some(values) => terms.array = terms.array.or_else(|| array_of(values)),
        None if indices.is_empty() => {}
        None => {
            request.sweep.sweep.push(axis + &Vec::from_iter(indices.iter().map(u32::to_string)).join(","))
        }
    }
    request.argv.insert(0, absolute(path)?.into());
    request.script_as_read = Some(Arc::new(ScriptAsRead { text, terms }));
    Ok(settings)
}

/// The array that `--sweep task=…` stands for, as `sbatch --array` would. `None` unless its values are numbers.
fn array_of(values: &str) -> Option<TaskArray> {
    let values = sweep_values::parse(values, MOST_JOBS).ok()?;
    let indices: Vec<u32> = values.iter().map(|value| value.parse().ok()).collect::<Option<_>>()?;
    let step = if let [first, second, ..] = indices[..] { first.abs_diff(second) } else { 1 };
    TaskArray::of(&indices, step)
}

/// Names the variables that the script reads and will not have. A missing folder would put its files at `/`, and is refused.
pub fn check_variables(client: &Client, path: &Path, request: &JobRequest) -> Result<()> {
    let Some(script) = request.script_as_read.as_ref() else { return Ok(()) };
    let mut unset = unset_variables(&script.text, script.terms.array.is_some());
    let passed = variable_names(&request.environment.env);
    unset.retain(|name| !passed.contains(name) && client.backend.require(Feature::SlurmOptions).is_err());
    if let Some(name) = unset.iter().find(|name| name.ends_with("DIR") || name.contains("SCRATCH")) {
        return Err(Failure::usage(format!(
            "{} uses the folder ${name}, which only its own cluster sets",
            path.display()
        ))
        .hint(format!("name one with --env {name}=FOLDER")));
    } else if !unset.is_empty() {
        client.warn(format!(
            "{} reads variables that will not be set: {}",
            path.display(),
            Vec::from_iter(unset).join(", ")
        ));
    }
    Ok(())
}

/// Sets what Slurm would, for what nothing else has given a value.
pub fn add_fallbacks(client: &Client, path: &Path, request: &mut JobRequest) {
    request.name = request.name.take().or(path.file_stem().map(Into::into));
    if !request.gpus.has_count() && request.gpus.gpu_ids.is_empty() && request.resources.total_gpus.is_none()
    {
        client.warn(format!("{} asks for no GPU, and gets none; add --gpus 1 for one", path.display()));
        request.gpus.gpus = Some("0".into());
    }
}
