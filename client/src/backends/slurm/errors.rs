//! What Slurm refuses, and what has no meaning in its pools.

use gpudibs_slurm::CallError;

use crate::backend::Feature;
use crate::failure::{Failure, Result};

impl From<CallError> for Failure {
    fn from(error: CallError) -> Failure {
        match error {
            CallError::Refused(why) | CallError::BadDependency(why) | CallError::Closed(why) => {
                Failure::usage(format!("Slurm refuses: {why}"))
            }
            CallError::SubmitLimit(_) => Failure::failed(error.to_string()),
            CallError::NoProgram(..) => Failure::failed(error.to_string())
                .hint("a Slurm pool is used from a login node of its cluster"),
            CallError::Silent(_) => {
                Failure::failed(error.to_string()).hint("`scontrol ping` tells whether its controller is up")
            }
        }
    }
}

/// The error for what has no meaning in a Slurm pool.
pub fn refuse(what: &str, why: &str) -> Failure {
    Failure::usage(format!("{what} has no meaning in a Slurm pool: {why}"))
}

pub fn require(feature: Feature) -> Result<()> {
    use Feature::*;
    let why = match feature {
        Shell | Exec | Requests | SlurmOptions => return Ok(()),
        Priority => {
            return Err(refuse(feature.name(), "Slurm orders its queue")
                .hint("--sbatch-option=--nice=N lets a job go later"));
        }
        Advise | Book | Bookings | Unbook => "Slurm picks the cards, and has reservations of its own",
        GpuIds | Strategy | TestJobs => "Slurm picks the cards",
        MinFreeMemory | Hardware => "Slurm knows cards by type; use --gpu-model or --partition",
        Share | MaxUtil | AllowProc => "Slurm hands out whole, unused cards",
        Sync => "its nodes have the shared disk",
        Now => "every job goes through Slurm's queue",
        Autostart => "Slurm keeps the queue through a reboot",
        EndRest => "Slurm takes bad nodes out of use itself",
        CachedGpus => "no host is probed",
        CleanOptions => "there are no locks, and only jobs that Slurm is done with are settled",
    };
    Err(refuse(feature.name(), why))
}
