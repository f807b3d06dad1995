//! Every environment variable that gpudibs defines.

use std::path::PathBuf;

// Read by the programs.

/// The pool, where `--pool` is not given.
pub const POOL: &str = "GPUDIBS_POOL";
/// Where the private folder for ssh's sockets goes, in place of `/tmp`.
pub const SCRATCH: &str = "GPUDIBS_SCRATCH";
/// The conda, mamba or micromamba program to use.
pub const CONDA: &str = "GPUDIBS_CONDA";
/// The folder of sockets on which a test build asks which faults to inject. See [`crate::fault`].
pub const FAULTS: &str = "GPUDIBS_FAULTS";
/// Set by the shell's completion script, to the shell's name.
pub const COMPLETE: &str = "GPUDIBS_COMPLETE";
/// Before a variable's name: the value that `--env NAME` passes on, in place of the variable's own.
pub const VALUE_PREFIX: &str = "GPUDIBS_VALUE_OF_";

// Set for a job. A custom probe gets `HOST` too.

pub const JOB_ID: &str = "GPUDIBS_JOB_ID";
pub const JOB_DIR: &str = "GPUDIBS_JOB_DIR";
/// The job's own folder for its results, the same in every attempt.
pub const OUTPUT: &str = "GPUDIBS_OUTPUT";
pub const HOST: &str = "GPUDIBS_HOST";
pub const GPU_COUNT: &str = "GPUDIBS_GPU_COUNT";
/// `nvidia` or `amd`, for a job with GPUs.
pub const VENDOR: &str = "GPUDIBS_VENDOR";
/// A TCP port that no other job on the host has.
pub const PORT: &str = "GPUDIBS_PORT";
/// How many processors the job is pinned to. Set only if it is.
pub const CPUS: &str = "GPUDIBS_CPUS";
/// For a job with `--nodes`: a file with a line for each node.
pub const HOSTFILE: &str = "GPUDIBS_HOSTFILE";
/// For a job across hosts: this node's network interface towards the others.
pub const INTERFACE: &str = "GPUDIBS_INTERFACE";
/// For what `gpudibs exec` runs: the pid of the job's main program.
pub const PID: &str = "GPUDIBS_PID";
pub const ATTEMPT: &str = "GPUDIBS_ATTEMPT";

/// Also for the `--on-batch-end` text.
pub const BATCH: &str = "GPUDIBS_BATCH";
pub const PARAMETER_PREFIX: &str = "GPUDIBS_PARAM_";

/// The variable that holds a sweep's value for this key.
pub fn parameter(key: &str) -> String {
    format!("{PARAMETER_PREFIX}{}", key.to_ascii_uppercase().replace(['-', '.'], "_"))
}

// Set for the `--on-end` text, beside `JOB_ID`, `JOB_DIR`, `HOST` and `ATTEMPT`.

pub const JOB_NAME: &str = "GPUDIBS_JOB_NAME";
pub const STATUS: &str = "GPUDIBS_STATUS";
pub const EXIT_CODE: &str = "GPUDIBS_EXIT_CODE";
pub const REASON: &str = "GPUDIBS_REASON";
/// The text itself, which is kept with the job's private variables.
pub const ON_END: &str = "GPUDIBS_ON_END";

/// Not a variable of the job: its standard input in base64, which is kept with its private variables.
pub const INPUT: &str = "GPUDIBS_INPUT";
/// Likewise, the text of its `--script`.
pub const SCRIPT: &str = "GPUDIBS_SCRIPT";
/// What is kept with a job's variables, and is too large to be one.
pub const ATTACHMENTS: [&str; 2] = [INPUT, SCRIPT];
/// Digests of the variables that Slurm was given, for the supervisor there.
pub const SENT_TO_SLURM: &str = "GPUDIBS_SENT_TO_SLURM";
/// Tells `launch.sh` the pid of the supervisor that started it, and so that it should record what happens.
pub const SUPERVISED: &str = "GPUDIBS_SUPERVISED";

/// A variable that holds a path. An empty one counts as unset.
pub fn path(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The masks by which a program is told which cards it may use.
pub const CUDA_MASK: &str = "CUDA_VISIBLE_DEVICES";
pub const HIP_MASK: &str = "HIP_VISIBLE_DEVICES";
pub const ROCR_MASK: &str = "ROCR_VISIBLE_DEVICES";
