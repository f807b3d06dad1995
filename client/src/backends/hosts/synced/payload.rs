//! Rewriting a job's spec and environment for a host without the shared disk, with that host's paths.

use std::path::Path;

use gpudibs_jobs::environment::Environment;
use gpudibs_jobs::import_paths::{SEARCH_PATHS, turn_list};
use gpudibs_jobs::{Activation, Inheritance, Snapshot, Spec, Workdir};
use gpudibs_pool::{OsText, variables};
use gpudibs_protocol::synced::JobPayload;

use super::push::Pushed;
use crate::script_paths;

/// Builds the job that the host runs. Retries, dependencies, batches and `--on-end` stay with this machine.
pub fn pack(
    spec: &Spec,
    mut environment: Environment,
    pushed: &Pushed,
    inheritance: Option<Box<Inheritance>>,
) -> JobPayload {
    let given = spec.sync.as_ref().map_or(&[][..], |sync| &sync.env_names);
    environment.retain(|name, _| {
        let name = name.to_string_lossy();
        name == variables::BATCH
            || variables::ATTACHMENTS.contains(&&*name)
            || name.starts_with(variables::PARAMETER_PREFIX)
            || (name != variables::ON_END && (spec.clean_env || given.iter().any(|given| *given == name)))
    });
    let Pushed { tree, inside, .. } = pushed;
    let under = |folder: &OsText| OsText::new(folder.as_path().join(inside).components().as_path());
    // A path into the code here, or into its snapshot, means the same place in the tree there.
    let roots = Vec::from_iter(
        spec.snapshot.iter().map(|snapshot| snapshot.copy.as_path()).chain([pushed.root.as_path()]),
    );
    let counterpart = |path: &Path| {
        let real = path.canonicalize().ok().filter(|_| path.is_absolute())?;
        let inside = roots.iter().find_map(|root| real.strip_prefix(root.canonicalize().ok()?).ok())?;
        Some(tree.path.as_path().join(inside).components().collect())
    };
    let mut spec = spec.clone();
    script_paths::turn(&mut spec, counterpart);
    for (_, list) in environment.iter_mut().filter(|(name, _)| SEARCH_PATHS.iter().any(|known| name == known))
    {
        *list = turn_list(list, counterpart).unwrap_or_else(|| list.clone());
    }
    JobPayload {
        activation_paths: spec.activation.iter().flat_map(|it| places_of(it, pushed)).collect(),
        spec: Spec {
            workdir: Workdir::unidentified(under(&tree.project)),
            snapshot: Some(Snapshot {
                original: tree.project.clone(),
                copy: tree.path.clone(),
                workdir: under(&tree.path),
                is_exclusive: false,
                since_attempt: None,
            }),
            inheritance,
            clean_env: true,
            env_names: environment.keys().map(|name| name.to_string_lossy().into()).collect(),
            after: Vec::new(),
            after_list: None,
            retries: 0,
            has_on_end: false,
            batch: None,
            ..spec
        },
        environment: environment.into_iter().map(|(name, value)| (OsText(name), OsText(value))).collect(),
    }
}

/// Where the host may have the job's conda environment or venv, in order: at the same place in the project's folder,
/// at the same absolute path, or at the same place in the host's home folder.
fn places_of(activation: &Activation, pushed: &Pushed) -> Vec<OsText> {
    let (Activation::Conda(path) | Activation::Venv(path)) = activation;
    let path = path.as_path();
    let moved = |from: &Path, to: &Path| Some(to.join(path.strip_prefix(from).ok()?));
    let places = [
        moved(&pushed.root, pushed.tree.project.as_path()),
        path.is_absolute().then(|| path.into()),
        variables::path("HOME").and_then(|home| moved(&home, Path::new("~"))),
    ];
    places.into_iter().flatten().map(OsText::new).collect()
}
