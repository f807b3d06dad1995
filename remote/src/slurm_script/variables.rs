//! The variables that a script expects of Slurm.

use std::ffi::OsString;

use gpudibs_jobs::slurm_script::{ARRAY_KEY, job_number};
use gpudibs_jobs::{Run, SlurmScript, Spec};
use gpudibs_pool::account;

/// In a Slurm pool, only those that Slurm does not set as the script expects. `nodes` are the addresses of a job's hosts,
/// or empty for a job on one.
pub fn variables(spec: &Spec, script: &SlurmScript, run: &Run, nodes: &[String]) -> Vec<(String, OsString)> {
    let number = job_number(spec.job_id.short());
    let mut numbers = vec![("CPUS_PER_TASK", spec.cpus_per_task().or(script.cpus_per_task))];
    let mut texts =
        vec![("JOB_NAME", spec.job_name.clone()), ("SUBMIT_HOST", spec.launcher.machine.host_name.clone())];
    if let Some((_, index)) = spec.params.iter().find(|(key, _)| key == ARRAY_KEY) {
        let array = script.array;
        texts.push(("ARRAY_TASK_ID", index.clone()));
        numbers.extend([
            ("ARRAY_JOB_ID", Some(array.map_or(number, |array| array.id))),
            ("ARRAY_TASK_COUNT", array.map(|array| array.count)),
            ("ARRAY_TASK_MIN", array.map(|array| array.min)),
            ("ARRAY_TASK_MAX", array.map(|array| array.max)),
            ("ARRAY_TASK_STEP", array.map(|array| array.step)),
        ]);
    }
    if run.slurm_job_id.is_none() {
        let list = if nodes.is_empty() { account::host_name() } else { nodes.join(",") };
        let (count, gpus) = (Some(spec.node_count()), Some(run.gpus().len() as u32).filter(|&gpus| gpus > 0));
        let tasks = script.tasks_per_node.map(|each| each.saturating_mul(spec.node_count()));
        let cores = std::thread::available_parallelism().ok().map(|cores| cores.get() as u32);
        let promised = run.terms.as_ref().map(|terms| terms.cpus.len() as u32).filter(|&cpus| cpus > 0);
        texts.extend([("JOB_NODELIST", list.clone()), ("NODELIST", list), ("JOB_USER", spec.user.clone())]);
        texts.extend(gpus.map(|_| ("JOB_GPUS", run.indices())));
        numbers.extend([
            ("JOB_ID", Some(number)),
            ("JOBID", Some(number)),
            ("JOB_NUM_NODES", count),
            ("NNODES", count),
            ("NTASKS", tasks),
            ("NPROCS", tasks),
            ("NTASKS_PER_NODE", script.tasks_per_node),
            ("GPUS_ON_NODE", gpus),
            ("GPUS_PER_NODE", gpus),
            ("GPUS_PER_TASK", script.gpus_per_task),
            ("CPUS_ON_NODE", promised.or(cores)),
            ("MEM_PER_NODE", spec.needs.memory_mb.and_then(|mb| mb.try_into().ok())),
            ("RESTART_COUNT", (spec.attempt > 1).then(|| spec.attempt - 1)),
            ("NODEID", Some(0)),
            ("PROCID", Some(0)),
            ("LOCALID", Some(0)),
        ]);
    }
    texts.extend(numbers.into_iter().filter_map(|(name, number)| Some((name, number?.to_string()))));
    let mut all =
        Vec::from_iter(texts.into_iter().map(|(name, value)| (format!("SLURM_{name}"), value.into())));
    all.push(("SLURM_SUBMIT_DIR".into(), submit_dir(spec, script)));
    all.extend(run.slurm_job_id.is_none().then(|| ("SLURMD_NODENAME".into(), account::host_name().into())));
    all
}

/// `cd $SLURM_SUBMIT_DIR` must not lead a job out of its snapshot.
fn submit_dir(spec: &Spec, script: &SlurmScript) -> OsString {
    let Some(folder) = &script.submit_dir else { return spec.run_dir().0.clone() };
    let in_snapshot = spec.snapshot.as_ref().and_then(|snapshot| snapshot.counterpart(folder.as_path()));
    in_snapshot.map_or_else(|| folder.0.clone(), Into::into)
}
