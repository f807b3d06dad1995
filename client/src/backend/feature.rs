//! The commands and options that only some back ends support.

use crate::failure::Failure;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feature {
    Advise,
    Book,
    Bookings,
    Unbook,
    Now,
    Priority,
    GpuIds,
    Strategy,
    Hardware,
    MinFreeMemory,
    Sync,
    Share,
    MaxUtil,
    AllowProc,
    CachedGpus,
    TestJobs,
    CleanOptions,
    Autostart,
    EndRest,
    Shell,
    Exec,
    Requests,
    SlurmOptions,
}

impl Feature {
    /// The command or option, as the user knows it.
    pub fn name(self) -> &'static str {
        match self {
            Feature::Advise => "advise",
            Feature::Book => "book",
            Feature::Bookings => "bookings",
            Feature::Unbook => "unbook",
            Feature::Now => "--now",
            Feature::Priority => "a priority",
            Feature::GpuIds => "--gpu-ids",
            Feature::Strategy => "--strategy",
            Feature::Hardware => "--vendor, --arch, --min-compute or --min-cuda",
            Feature::MinFreeMemory => "--min-free-mem-gb",
            Feature::Sync => "--sync",
            Feature::Share => "--share",
            Feature::MaxUtil => "--max-util",
            Feature::AllowProc => "--allow-proc",
            Feature::CachedGpus => "--cached",
            Feature::TestJobs => "--jobs",
            Feature::CleanOptions => "--dry-run or --force",
            Feature::Autostart => "autostart",
            Feature::EndRest => "end-rest",
            Feature::Exec => "exec",
            Feature::Shell => "shell",
            Feature::Requests => "changes to a running job",
            Feature::SlurmOptions => "--partition, --qos, --account or --sbatch-…",
        }
    }

    /// The feature that an option of `submit` needs, if it needs one.
    pub fn of_option(option: &str) -> Option<Feature> {
        Some(match option {
            "priority" => Feature::Priority,
            "gpu-ids" => Feature::GpuIds,
            "strategy" => Feature::Strategy,
            "min-free-mem-gb" => Feature::MinFreeMemory,
            "vendor" | "arch" | "min-compute" | "min-cuda" => Feature::Hardware,
            "sync" => Feature::Sync,
            "share" => Feature::Share,
            "max-util" => Feature::MaxUtil,
            "allow-proc" => Feature::AllowProc,
            "partition" | "qos" | "account" | "sbatch-option" | "sbatch-template" => Feature::SlurmOptions,
            _ => return None,
        })
    }

    pub fn unsupported(self) -> Failure {
        Failure::usage(format!("this pool's back end does not support {}", self.name()))
    }
}
