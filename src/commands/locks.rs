//! `gpudibs locks`

use gpudibs_client::backend::LockReport;
use gpudibs_client::failure::Result;
use gpudibs_jobs::JobId;
use gpudibs_pool::duration;
use schemars::JsonSchema;
use serde::Serialize;

use crate::output::{self, BAD};
use crate::render::table::{Table, cell, styled};
use crate::session::Session;

#[derive(Serialize, JsonSchema)]
pub struct LockList<'a> {
    locks: &'a [LockReport],
}

pub fn run(session: &Session) -> Result<u8> {
    let reports = session.locks()?;
    if session.json {
        output::json(&LockList { locks: &reports })?;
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
