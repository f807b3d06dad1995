//! The list of locks, with those that hosts without the shared disk keep for themselves.

use gpudibs_jobs::index;
use gpudibs_locks::{Found, Locks};

use crate::backend::LockReport;
use crate::context::Context;
use crate::failure::Result;

pub fn list(context: &Context) -> Result<Vec<LockReport>> {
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
        reports.extend(run.gpus().iter().map(|gpu| LockReport {
            path: format!("{}:{root}/locks", run.host()),
            host: Some(run.host().to_owned()),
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
    Ok(reports)
}
