//! Which of several sources gives each option its value.

use std::collections::BTreeSet;

use crate::option_file::{ACTIVATIONS, BATCH_KEYS, GRID_KEYS, Setting, Settings};
use crate::request::JobRequest;

/// What a request is for. Each takes only the defaults that make sense for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Submit,
    Run,
    Shell,
    /// One entry of a job file, or the lines of `--jobs-from`.
    Listed,
}

/// One source of values, such as a profile.
pub struct Layer<'a> {
    /// What to call it, before the line.
    pub label: String,
    pub settings: &'a Settings,
    pub is_trusted: bool,
}

pub struct Choice<'a> {
    pub option: &'a str,
    pub setting: &'a Setting,
    pub layer: &'a Layer<'a>,
}

/// The values that the layers add to what the user has given. The first layer wins, except that `env` and `sbatch-option` add up.
pub fn choose<'a>(request: &JobRequest, purpose: Purpose, layers: &'a [Layer<'a>]) -> Vec<Choice<'a>> {
    let mut decided = BTreeSet::from_iter(unfit_for(purpose, request));
    decided.extend(request.defaults.off.iter().map(String::as_str));
    decided.extend(request.defaults.given.iter().flat_map(|(option, values)| decided_by(option, values)));
    let mut choices = Vec::new();
    for layer in layers {
        let open =
            Vec::from_iter(layer.settings.iter().filter(|(option, _)| !decided.contains(option.as_str())));
        decided.extend(open.iter().flat_map(|(option, setting)| decided_by(option, &setting.values)));
        let on = open.into_iter().filter(|(_, setting)| !setting.is_off());
        choices.extend(on.map(|(option, setting)| Choice { option, setting, layer }));
    }
    let makes_batch = |option: &str| option == "batch" || GRID_KEYS.contains(&option);
    let has_batch = purpose == Purpose::Listed
        || !request.sweep.is_empty()
        || request.batch.batch.is_some()
        || choices.iter().any(|choice| makes_batch(choice.option));
    choices.retain(|choice| has_batch || !BATCH_KEYS.contains(&choice.option));
    choices
}

fn unfit_for(purpose: Purpose, request: &JobRequest) -> Vec<&'static str> {
    const NOT_FOR_A_SHELL: [&str; 8] =
        ["retries", "resumes", "signal", "preemptible", "hold", "on-end", "nodes", "total-gpus"];
    let mut unfit = match purpose {
        Purpose::Submit if !request.now => Vec::new(),
        Purpose::Submit | Purpose::Run => GRID_KEYS.into(),
        Purpose::Listed => [&GRID_KEYS[..], &["batch"]].concat(),
        Purpose::Shell => [&GRID_KEYS[..], &BATCH_KEYS, &NOT_FOR_A_SHELL].concat(),
    };
    unfit.extend(["hold", "at"].into_iter().filter(|_| request.now));
    unfit
}

/// The options whose defaults would contradict this one, itself included.
fn decided_by<'a>(option: &'a str, values: &[String]) -> Vec<&'a str> {
    let others: &[&str] = match option {
        _ if values.is_empty() => &[],
        "env" | "sbatch-option" => return Vec::new(),
        _ if ACTIVATIONS.contains(&option) => &ACTIVATIONS,
        "preemptible" | "no-preemptible" => &["preemptible", "no-preemptible"],
        "gpus" if values == ["0"] => &["gpu-ids", "total-gpus", "share", "idle-timeout"],
        "gpus" | "gpu-ids" => &["gpus", "gpu-ids", "total-gpus"],
        "total-gpus" => &["gpus", "gpu-ids", "nodes"],
        "host" => &["exclude-host"],
        "join" => &["batch"],
        _ => &[],
    };
    [others, &[option]].concat()
}
