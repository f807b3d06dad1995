//! The arguments by which a command is told which jobs to act on.

use gpudibs_client::selection::Selection;
use gpudibs_jobs::Status;

/// The jobs that a command acts on.
#[derive(clap::Args)]
pub struct SelectionArgs {
    /// An id, a start of its hex part, a name, `last`, or batch:NAME
    #[arg(value_name = "JOB", required_unless_present_any = ["status", "batch"])]
    jobs: Vec<String>,
    /// All your jobs in these states; with JOB, only those of them
    #[arg(long, value_name = "S[,S]", value_delimiter = ',')]
    status: Vec<Status>,
    /// The jobs of your newest batch of this name; with --status, only those of them
    #[arg(long, value_name = "B", conflicts_with = "jobs")]
    batch: Option<String>,
}

impl SelectionArgs {
    pub fn get(&self) -> Selection {
        Selection { jobs: self.jobs.clone(), status: self.status.clone(), batch: self.batch.clone() }
    }
}
