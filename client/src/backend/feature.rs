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
    Requests,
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
            Feature::Shell => "shell",
            Feature::Requests => "changes to a running job",
        }
    }

    pub fn unsupported(self) -> Failure {
        Failure::usage(format!("this pool's back end does not support {}", self.name()))
    }
}
