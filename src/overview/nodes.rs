//! A Slurm cluster's nodes, as `gpus` and `top` show them.

use gpudibs_policy::{Gpu, Needs};
use gpudibs_pool::{Pool, Timestamp};

use super::{GpuReport, HostReport, State};
use crate::failure::Result;
use crate::slurm::nodes::{Node, with_users};
use crate::table::{Cell, cell, styled};

pub const TITLES: [&str; 8] = ["PARTITION", "NODE", "STATE", "GPUS FREE", "MODEL", "CPUS", "MEMORY", "USERS"];

pub fn reports(pool: &Pool, needs: &Needs) -> Result<Vec<HostReport>> {
    Ok(with_users(pool, needs)?.into_iter().map(Node::into_report).collect())
}

impl Node {
    fn into_report(self) -> HostReport {
        let gpu = |(index, (name, is_used)): (u32, &(Option<String>, bool))| {
            let (state, reason) = match (is_used, self.takes_jobs()) {
                (true, _) => (State::Job, Some("in use by a Slurm job".into())),
                (_, false) => (State::Off, Some(format!("its node is {}", self.state))),
                _ => (State::Free, None),
            };
            GpuReport::bare(Gpu { index, name: name.clone(), ..Gpu::default() }, state, reason)
        };
        HostReport {
            host: self.name.clone(),
            enabled: self.takes_jobs(),
            note: self.reason.clone(),
            error: None,
            probed_at: Some(Timestamp::now()),
            machine: None,
            gpus: (0..).zip(&self.gpus).map(gpu).collect(),
            slurm: Some(self),
        }
    }

    pub fn words(&self) -> impl Iterator<Item = &String> {
        self.users.keys().chain(&self.partitions)
    }

    /// Under [`TITLES`]. Processors and memory are those in use, and all.
    pub fn cells(&self, report: &HostReport) -> [Cell; 8] {
        let mut models: Vec<&str> = self.gpus.iter().filter_map(|(model, _)| model.as_deref()).collect();
        models.dedup();
        let users = self
            .users
            .iter()
            .map(|(user, &gpus)| if gpus > 0 { format!("{user}({gpus})") } else { user.clone() });
        let state = match report.free() {
            _ if !report.enabled => State::Fault,
            0 => State::Job,
            _ => State::Free,
        };
        let gigabytes = |mb: u64| (mb as f64 / 1024.0).round();
        [
            cell(self.partitions.join(",")),
            cell(&self.name),
            styled(state.style(), &self.state),
            styled(state.style(), format!("{} of {}", report.free(), self.gpus.len())),
            cell(if models.is_empty() { "-".into() } else { models.join(",") }),
            cell(format!("{}/{}", self.cpus_used, self.cpus)),
            cell(format!("{}/{}G", gigabytes(self.memory_used_mb), gigabytes(self.memory_total_mb))),
            cell(users.chain(self.reason.clone()).collect::<Vec<_>>().join(" ")),
        ]
    }
}
