//! Looking inside one of the user's running jobs.

use std::time::Duration;

use gpudibs_jobs::Run;
use gpudibs_policy::count;
use gpudibs_pool::parallel_map;
use gpudibs_process::frames;
use gpudibs_protocol::JobProcess;
use gpudibs_protocol::terminal::ExecCommand;

use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::job::{Job, NodeProcess};
use crate::link::Link;

impl Client {
    /// Asks the host of the node with this rank, and gives up after `patience`.
    pub(crate) fn processes(&self, job: &Job, rank: usize, patience: Duration) -> Result<Vec<JobProcess>> {
        self.backend.processes(job.running_node(rank)?, patience)
    }

    /// Those of all its nodes, which are asked at once. Empty unless the job is the user's, and runs.
    pub fn all_processes(&self, job: &Job, patience: Duration) -> Result<Vec<NodeProcess>> {
        let is_to_ask = job.attempt.is_mine() && !job.is_finished();
        let runs =
            Vec::from_iter(job.unfinished_parts().into_iter().map(|(_, run)| run).filter(|_| is_to_ask));
        let answers = parallel_map(&runs, |run| {
            let processes = self.backend.processes(run, patience)?.into_iter();
            Ok(Vec::from_iter(processes.map(|process| NodeProcess { host: run.host().into(), process })))
        });
        Ok(answers.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// Starts a command beside the job. The link carries its [input and output](gpudibs_protocol::terminal).
    pub fn exec(&self, job: &Job, rank: usize, command: &ExecCommand) -> Result<Link> {
        let run = job.running_node(rank)?;
        if run.terms.is_none() {
            return Err(Failure::failed(format!(
                "an earlier release of gpudibs has started {}",
                job.label()
            ))
            .hint(format!("reach it with `ssh {}`", run.host())));
        }
        let mut link = self.backend.connect_for_exec(run)?;
        link.outbox.extend(frames::frame(command));
        Ok(link)
    }
}

impl Job {
    pub(crate) fn require_mine(&self) -> Result<()> {
        match self.attempt.is_mine() {
            true => Ok(()),
            false => Err(Failure::failed(format!(
                "{} is a job of {}, and not yours",
                self.label(),
                self.attempt.user()
            ))),
        }
    }

    /// What the supervisor with this rank runs, if the job is the user's and runs.
    pub(crate) fn running_node(&self, rank: usize) -> Result<&Run> {
        self.require_mine()?;
        let Some(run) = self.state.run().filter(|_| !self.is_finished()) else {
            return Err(Failure::failed(format!("{} is not running: it is {}", self.label(), self.status())));
        };
        let node = self.unfinished_parts().into_iter().find(|(other, _)| *other == rank);
        node.map(|(_, part)| part).ok_or_else(|| match run.nodes().len() {
            nodes if rank >= nodes => Failure::usage(format!(
                "the job has no node {rank}: it has {}, counted from 0",
                count(nodes, "node")
            )),
            _ if run.slurm_job_id.is_some() => {
                Failure::usage("on Slurm, gpudibs reaches only a job's first node")
                    .hint("`srun --overlap --jobid ID --nodelist NODE` reaches the others")
            }
            _ => {
                Failure::failed(format!("node {rank} of the job has ended")).hint("name another with --node")
            }
        })
    }
}
