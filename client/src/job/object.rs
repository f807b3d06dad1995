//! The job object, and lists of them.

use std::collections::BTreeMap;

use gpudibs_jobs::{Dependency, JobId, Node, Run, Status, Stream, Usage};
use gpudibs_pool::Timestamp;
use gpudibs_protocol::JobProcess;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Flag, Job, command_line};

/// Scripts rely on these names. What is not known yet is null.
#[derive(Serialize, JsonSchema)]
pub struct JobObject {
    job_id: JobId,
    job_name: String,
    job_dir: String,
    /// `GPUDIBS_OUTPUT`
    output_dir: String,
    batch: Option<String>,
    params: BTreeMap<String, String>,
    user: String,
    status: Status,
    finished: bool,
    reason: Option<String>,
    host: Option<String>,
    gpu_index: Option<u32>,
    gpu_indices: Option<Vec<u32>>,
    gpu_uuids: Option<Vec<String>>,
    remote_pid: Option<i32>,
    slurm_job_id: Option<String>,
    /// All that it runs on, of which `host` is the first.
    hosts: Option<Vec<String>>,
    nodes: Option<Vec<NodeObject>>,
    exit_code: Option<i32>,
    attempt: u32,
    created_at: Timestamp,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
    stdout_log: String,
    stderr_log: String,
    command: String,
    workdir: String,
    /// On a host without the shared disk.
    remote_workdir: Option<String>,
    git_commit: Option<String>,
    git_dirty: Option<bool>,
    priority: i32,
    held: bool,
    preemptible: bool,
    time_limit_seconds: Option<f64>,
    /// What it has asked for: its nodes, and on each the GPUs, the processors and the RAM.
    node_count: u32,
    gpus: u32,
    gpu_model: Option<String>,
    cpus: Option<u32>,
    mem_mb: Option<u64>,
    /// The patterns of `--artifact`.
    artifacts: Vec<String>,
    /// What this attempt waits or has waited for. With more than 16 they are null, except in `show`.
    dependencies: Option<Vec<DependencyObject>>,
    key: Option<String>,
    /// `GPUDIBS_PORT`
    port: Option<u16>,
    /// In `ls` and `show`: when a waiting job is likely to start at the latest.
    latest_start_at: Option<Timestamp>,
    share_mb: Option<u64>,
    flags: Vec<Flag>,
    peak_gpu_memory_mb: Option<u64>,
    mean_gpu_memory_mb: Option<u64>,
    peak_gpu_utilization: Option<u64>,
    mean_gpu_utilization: Option<u64>,
    peak_ram_mb: Option<u64>,
    cpu_seconds: Option<f64>,
    /// Only in `show --processes`.
    #[serde(skip_serializing_if = "Option::is_none")]
    processes: Option<Vec<NodeProcess>>,
}

#[derive(Serialize, JsonSchema)]
struct DependencyObject {
    job_id: JobId,
    /// True for `--after-ok`, and false for `--after-any`.
    must_complete: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct NodeProcess {
    pub host: String,
    #[serde(flatten)]
    pub process: JobProcess,
}

fn dependency_objects(dependencies: &[Dependency]) -> Vec<DependencyObject> {
    dependencies
        .iter()
        .map(|it| DependencyObject { job_id: it.job.clone(), must_complete: it.must_complete })
        .collect()
}

#[derive(Serialize, JsonSchema)]
struct NodeObject {
    host: String,
    gpu_indices: Vec<u32>,
}

impl Job {
    /// The object with what takes longer to find out.
    pub fn full_object(&self, processes: Option<Vec<NodeProcess>>) -> JobObject {
        // Only its own user can read a job's list of dependencies.
        let all = self.folder().and_then(|jobs| self.spec.dependencies(&jobs)).ok();
        JobObject { dependencies: all.as_deref().map(dependency_objects), processes, ..self.object() }
    }

    pub fn object(&self) -> JobObject {
        let (run, end, dir) = (self.state.run(), self.state.end(), &self.attempt.dir);
        let usage = self.usage().unwrap_or_default();
        let (Usage { memory_mb, utilization, .. }, host_use) = (&usage, self.host_use(&usage));
        let (code, noted) = (self.code(), self.note.iter().flat_map(|note| note.flags.iter().copied()));
        let (priority, held) = self.standing();
        JobObject {
            job_id: self.id().clone(),
            output_dir: self.spec.output_dir(self.attempt.parent()).display().to_string(),
            job_name: self.spec.job_name.clone(),
            job_dir: dir.path().display().to_string(),
            batch: self.spec.batch.as_ref().map(|batch| batch.name.clone()),
            params: self.spec.params.iter().cloned().collect(),
            user: self.attempt.user(),
            status: self.status(),
            finished: self.is_finished(),
            reason: self.reason(),
            host: run.map(|run| run.host().to_owned()),
            gpu_index: run.and_then(|run| Some(run.gpus().first()?.index)),
            gpu_indices: run.map(|run| run.gpus().iter().map(|gpu| gpu.index).collect()),
            gpu_uuids: run.map(|run| run.gpus().iter().map(|gpu| gpu.uuid.clone()).collect()),
            remote_pid: run.map(|run| run.holder.group.pid),
            slurm_job_id: self.slurm_job_id(),
            hosts: run.map(|run| run.hosts().map(String::from).collect()),
            nodes: run.map(|run| {
                let object = |node: &Node| NodeObject {
                    host: node.host.clone(),
                    gpu_indices: node.gpus.iter().map(|gpu| gpu.index).collect(),
                };
                run.nodes().iter().map(object).collect()
            }),
            exit_code: end.and_then(|end| end.exit_code),
            attempt: self.attempt.id.number,
            created_at: self.spec.created_at,
            started_at: run.map(|run| run.started_at),
            finished_at: end.map(|end| end.finished_at),
            stdout_log: dir.join(Stream::Stdout.file()).display().to_string(),
            stderr_log: dir.join(Stream::Stderr.file()).display().to_string(),
            command: command_line(&self.spec),
            workdir: self.spec.run_dir().to_string(),
            remote_workdir: run.and_then(|run| Some(run.unshared.as_ref()?.workdir.to_string())),
            priority,
            held,
            preemptible: self.spec.needs.preemptible,
            time_limit_seconds: self.spec.time_limit().map(|limit| limit.as_secs_f64()),
            node_count: self.spec.node_count(),
            gpus: self.spec.needs.gpus,
            gpu_model: self.spec.needs.gpu_model.clone(),
            cpus: self.spec.cpus(),
            mem_mb: self.spec.memory_mb(),
            artifacts: self.spec.artifacts.clone(),
            dependencies: self.spec.after_list.is_none().then(|| dependency_objects(&self.spec.after)),
            key: self.spec.key.clone(),
            port: run.and_then(Run::port),
            latest_start_at: self.latest_start(),
            processes: None,
            share_mb: self.spec.needs.share_mb,
            peak_ram_mb: host_use.map(|used| used.peak_ram_mb),
            cpu_seconds: host_use.map(|used| used.cpu_seconds),
            flags: noted.chain(code.has_changed.then_some(Flag::CodeChanged)).collect(),
            git_commit: code.commit,
            git_dirty: code.is_dirty,
            peak_gpu_memory_mb: memory_mb.map(|gauge| gauge.peak),
            mean_gpu_memory_mb: memory_mb.map(|gauge| gauge.mean.round() as u64),
            peak_gpu_utilization: utilization.map(|gauge| gauge.peak),
            mean_gpu_utilization: utilization.map(|gauge| gauge.mean.round() as u64),
        }
    }
}

/// `{"jobs": [...]}`
#[derive(Serialize, JsonSchema)]
pub struct JobList {
    jobs: Vec<JobObject>,
}

impl JobList {
    pub fn of<'a>(jobs: impl IntoIterator<Item = &'a Job>) -> JobList {
        JobList { jobs: jobs.into_iter().map(Job::object).collect() }
    }
}
