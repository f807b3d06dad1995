//! `gpudibs locks`

use gpudibs_jobs::{JobId, index};
use gpudibs_locks::{Found, Locks};
use gpudibs_pool::{Timestamp, duration};
use serde::Serialize;

use crate::context::Context;
use crate::failure::Result;
use crate::output::{self, BAD};
use crate::table::{Table, cell, styled};

#[derive(Default, Serialize)]
struct LockReport {
    path: String,
    host: Option<String>,
    gpu_index: Option<u32>,
    gpu_uuid: String,
    job_id: Option<String>,
    user: Option<String>,
    supervisor_pid: Option<i32>,
    locked_at: Option<Timestamp>,
    share_mb: Option<u64>,
    /// Why the lock cannot be understood.
    error: Option<String>,
}

pub fn run(context: &Context) -> Result<u8> {
    let locks = Locks::open(&context.pool)?;
    let report = |name| {
        let known = LockReport {
            path: locks.path(&name).display().to_string(),
            gpu_uuid: name.gpu_uuid()?.into(),
            ..LockReport::default()
        };
        Some(match locks.read(&name)? {
            Found::Unreadable(lock) => LockReport {
                error: Some(lock.to_string()),
                supervisor_pid: lock.holder.map(|holder| holder.supervisor.pid),
                ..known
            },
            Found::Lock(lock) => LockReport {
                host: Some(lock.host),
                gpu_index: lock.gpu_index,
                job_id: Some(lock.job_id),
                user: Some(lock.user),
                supervisor_pid: Some(lock.holder.supervisor.pid),
                locked_at: Some(lock.locked_at),
                share_mb: lock.share_mb,
                ..known
            },
        })
    };
    let mut reports: Vec<LockReport> = locks.names()?.into_iter().filter_map(report).collect();
    for (attempt, run) in index::unshared_runs(&context.pool)? {
        let root = run.unshared.as_ref().map(|place| place.remote_root.to_string()).unwrap_or_default();
        reports.extend(run.gpus.iter().map(|gpu| LockReport {
            path: format!("{}:{root}/locks", run.host),
            host: Some(run.host.clone()),
            gpu_index: Some(gpu.index),
            gpu_uuid: gpu.uuid.clone(),
            job_id: Some(attempt.id.job.to_string()),
            user: Some(attempt.user()),
            supervisor_pid: Some(run.holder.supervisor.pid),
            locked_at: Some(run.started_at),
            share_mb: attempt.spec().ok().and_then(|spec| spec.needs.share_mb),
            error: None,
        }));
    }
    reports.sort_by(|a, b| (&a.host, a.gpu_index, &a.path).cmp(&(&b.host, b.gpu_index, &b.path)));
    if context.json {
        output::json(&serde_json::json!({ "locks": reports }))?;
    } else if reports.is_empty() {
        output::say("no GPU is locked");
    } else {
        table(reports).print()?;
    }
    Ok(0)
}

fn table(reports: Vec<LockReport>) -> Table {
    let mut table = Table::new(&["HOST", "GPU", "USER", "JOB", "NAME", "HELD FOR", "SUPERVISOR"]);
    let or_unknown = |text: Option<String>| cell(text.unwrap_or("?".into()));
    for lock in reports {
        if let Some(error) = lock.error {
            table.row([cell("?"), styled(BAD, error)]);
            continue;
        }
        let id = lock.job_id.as_deref().and_then(JobId::parse);
        table.row(
            [
                lock.host,
                lock.gpu_index.map(|index| index.to_string()),
                lock.user,
                id.as_ref().map(|id| id.short().into()),
                id.as_ref().map(|id| id.name().into()),
                lock.locked_at.map(|time| duration::format_elapsed(time.age())),
                lock.supervisor_pid.map(|pid| pid.to_string()),
            ]
            .map(or_unknown),
        );
    }
    table
}
