//! A job's environment. Its values may be secret, so they are kept in one private file only.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpudibs_pool::{Transport, variables};

use crate::Spec;

pub type Environment = BTreeMap<OsString, OsString>;

/// The size limit of an environment file, which is above the most that Linux passes to a program.
pub(crate) const CAP: u64 = 16 << 20;

/// What gpudibs sets for a job, whatever the submitter had.
pub const SET_BY_GPUDIBS: [&str; 23] = [
    variables::VENDOR,
    variables::CUDA_MASK,
    "CUDA_DEVICE_ORDER",
    variables::JOB_ID,
    variables::JOB_DIR,
    variables::OUTPUT,
    variables::HOST,
    variables::GPU_COUNT,
    variables::ATTEMPT,
    variables::SUPERVISED,
    variables::JOB_NAME,
    variables::STATUS,
    variables::EXIT_CODE,
    variables::REASON,
    variables::ON_END,
    variables::BATCH,
    variables::PORT,
    variables::CPUS,
    variables::HOSTFILE,
    variables::INTERFACE,
    variables::INPUT,
    variables::SCRIPT,
    variables::PID,
];

/// What describes one machine, login or terminal, and would be wrong in a job elsewhere.
const BOUND: [&str; 24] = [
    "_",
    "BASHOPTS",
    "COLUMNS",
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "GPG_TTY",
    "HOST",
    "HOSTNAME",
    "KRB5CCNAME",
    "LINES",
    "NVIDIA_VISIBLE_DEVICES",
    "OLDPWD",
    "PWD",
    "REMOTEHOST",
    "SESSION_MANAGER",
    "SHELLOPTS",
    "SHLVL",
    "STY",
    "WAYLAND_DISPLAY",
    "WINDOW",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_SEAT",
    "XDG_VTNR",
];
const BOUND_PREFIXES: [&str; 7] = [
    "SSH_",
    "TMUX",
    "VSCODE_",
    "XDG_SESSION_",
    "CUDA_MPS_",
    variables::PARAMETER_PREFIX,
    variables::VALUE_PREFIX,
];

/// Variables by which a launcher, a scheduler or a GPU's runtime tells one process its rank or place. A job that
/// inherited them would take itself for that process, and wait for its peers. An entry that ends in `_` is a prefix.
const OF_THE_PROCESS: &[&str] = &[
    // torchrun, DeepSpeed, Lightning, JAX and TensorFlow
    "RANK",
    "LOCAL_RANK",
    "GROUP_RANK",
    "NODE_RANK",
    "CROSS_RANK",
    "ROLE_RANK",
    "ROLE_NAME",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_WORLD_SIZE",
    "ROLE_WORLD_SIZE",
    "LOCAL_SIZE",
    "CROSS_SIZE",
    "NNODES",
    "NPROC_PER_NODE",
    "PL_TRAINER_NUM_NODES",
    "MASTER_",
    "PET_",
    "TORCHELASTIC_",
    "JAX_COORDINATOR_",
    "JAX_PROCESS_ID",
    "JAX_NUM_PROCESSES",
    "TF_CONFIG",
    "NCCL_COMM_ID",
    // MPI and Horovod
    "OMPI_COMM_WORLD_",
    "OMPI_UNIVERSE_SIZE",
    "OMPI_MCA_ess",
    "OMPI_MCA_ess_",
    "OMPI_MCA_orte_",
    "PMI_",
    "PMIX_",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_",
    "HOROVOD_RANK",
    "HOROVOD_SIZE",
    "HOROVOD_LOCAL_",
    "HOROVOD_CROSS_",
    "HOROVOD_GLOO_RENDEZVOUS_",
    // Schedulers
    "SLURM_",
    "SLURMD_",
    "SRUN_DEBUG",
    "PBS_",
    "LSB_",
    "SGE_TASK_",
    "SUBMITIT_",
    "RAY_JOB_ID",
    "RAY_RAYLET_PID",
    // Services of the process
    "WANDB_SERVICE",
    "_WANDB_SERVICE",
    "WANDB_REQUIRE_SERVICE",
    "JPY_PARENT_PID",
    // Other vendors' masks
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "HABANA_VISIBLE_",
    "ASCEND_RT_VISIBLE_DEVICES",
    "NEURON_RT_VISIBLE_CORES",
    "TPU_VISIBLE_",
];
/// Slurm variables that are passed on, since they say how to reach a cluster and nothing about a process.
const OF_THE_CLUSTER: [&str; 3] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS"];

fn describes_process(name: &str) -> bool {
    let matches = |known: &&str| name == *known || (known.ends_with('_') && name.starts_with(known));
    OF_THE_PROCESS.iter().any(matches) && !OF_THE_CLUSTER.contains(&name)
}

/// Variables that gpudibs gives a default, each with the variable of its own that has the same value.
const DEFAULTS: [(&str, &str); 3] = [
    ("OMP_NUM_THREADS", variables::CPUS),
    ("GLOO_SOCKET_IFNAME", variables::INTERFACE),
    ("NCCL_SOCKET_IFNAME", variables::INTERFACE),
];

/// A job that is submitted from inside another is not to take that job's defaults for its user's choice.
fn is_default_of_this_job(name: &str) -> bool {
    // NCCL takes a leading `=` to mean the exact name.
    let value = |name| std::env::var(name).ok().map(|value| value.trim_start_matches('=').to_owned());
    DEFAULTS.iter().any(|(default, own)| name == *default && value(name) == value(own))
}

/// This process's environment, less what is bound to this machine, login or process.
pub fn portable() -> Environment {
    let is_bound = |name: &str| {
        BOUND.contains(&name)
            || describes_process(name)
            || SET_BY_GPUDIBS.contains(&name)
            || is_default_of_this_job(name)
            || BOUND_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    };
    std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(is_bound)).collect()
}

/// `NAME=VALUE` entries, each ended by a NUL byte, as in `/proc/PID/environ`.
pub fn encode(environment: &Environment) -> Vec<u8> {
    environment
        .iter()
        .flat_map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat())
        .collect()
}

pub fn decode(bytes: &[u8]) -> Environment {
    bytes.split(|&byte| byte == 0).filter_map(|entry| split(OsStr::from_bytes(entry))).collect()
}

/// The two sides of `NAME=VALUE`.
pub fn split(entry: &OsStr) -> Option<(OsString, OsString)> {
    let bytes = entry.as_bytes();
    let at = bytes.iter().position(|&byte| byte == b'=')?;
    Some((OsStr::from_bytes(&bytes[..at]).into(), OsStr::from_bytes(&bytes[at + 1..]).into()))
}

/// Keeps a job's standard input with its variables, which go wherever the job does.
pub fn put_input(environment: &mut Environment, input: &[u8]) {
    environment.insert(variables::INPUT.into(), BASE64_STANDARD.encode(input).into());
}

pub fn take_input(environment: &mut Environment) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(environment.remove(OsStr::new(variables::INPUT))?.as_bytes()).ok()
}

/// A job's environment: the variables that the submitter sent, on top of those that only this host knows.
pub fn for_job(spec: &Spec, sent: Environment, transport: Transport) -> Environment {
    let own = |name: &&str| Some((name.into(), std::env::var_os(name)?));
    let mut environment: Environment = match (spec.clean_env, transport) {
        (false, _) => Environment::new(),
        (true, Transport::Ssh) => portable(),
        // No login made this process: its environment is some submitter's.
        (true, Transport::Local) => {
            let path = ("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into());
            ["HOME", "LANG", "LOGNAME", "SHELL", "USER"].iter().filter_map(own).chain([path]).collect()
        }
    };
    environment.extend(["KRB5CCNAME", "CUDA_MPS_PIPE_DIRECTORY"].iter().filter_map(own));
    environment.extend(sent);
    environment.retain(|name, value| name != "TMPDIR" || Path::new(value).is_dir());
    environment
}
