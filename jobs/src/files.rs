//! The names in an attempt's folder. Any other name there is the job's own, and one of its results.

pub const SPEC: &str = "job.json";
/// What other users may know of a job whose `job.json` is closed to them.
pub const PUBLIC_SPEC: &str = "public.json";
pub const ENVIRONMENT: &str = "env";
pub const CLAIM: &str = "claim.json";
pub const END: &str = "end.json";
/// Why a private job failed, which may quote its output.
pub const REASON: &str = "reason.txt";
pub const CHANGES: &str = "changes.d";
pub const REQUESTS: &str = "requests.d";
pub const PREEMPTS: &str = "preempts.d";
/// For a job across hosts: the offers and decisions of its gathering, the files of its nodes, and their ends.
pub const ROUNDS: &str = "rounds.d";
pub const NODES: &str = "nodes.d";
pub const NODE_ENDS: &str = "ends.d";
/// In [`NODES`]: why all nodes are to stop, that the first has prepared the job, and the list of them.
pub(crate) const FIRST_STOP: &str = "stop.json";
pub const PREPARED: &str = "prepared";
pub const HOSTFILE: &str = "hostfile";
/// The host on which a waiting attempt reserves cards, or for a job across hosts all of them.
pub const RESERVED: &str = "reserved.json";
pub const CANCEL: &str = "cancel";
pub const STATUS: &str = "status";
pub const PID: &str = "pid";
pub const EXIT_CODE: &str = "exit_code";
/// The exit code as `launch.sh` leaves it, for the supervisor to publish.
pub const DRAFT_EXIT_CODE: &str = ".exit_code";
pub const STDOUT: &str = "stdout.log";
pub const STDERR: &str = "stderr.log";
/// A line for each time that the job turned from one log to the other, with the lengths that both had then.
pub const LOG_ORDER: &str = "logs.order";
/// On Slurm: the supervisor has begun to stop the job.
pub const STOPPING: &str = "stopping";
pub const STOP: &str = "stop.json";
pub const SCRIPT: &str = "launch.sh";
pub const USAGE: &str = "usage.json";
pub const CODE: &str = "git.json";
pub const SENT: &str = "slurm.json";
/// On Slurm: why the attempt waits in the pool, and has not been sent yet.
pub const DEFERRED: &str = "deferred";
pub const BATCH_SCRIPT: &str = "sbatch.sh";
/// For `--script`: its copy, the stand-ins for Slurm's programs, and what `srun` asks of the job's other hosts.
pub const SLURM_SCRIPT: &str = "script.d";
pub const SLURM_OUTPUT: &str = "slurm.out";
pub const BASHRC: &str = "bashrc";
pub const ON_END_MARK: &str = "on_end.started";
pub const ON_END_LOG: &str = "on_end.log";
pub const CHOICE: &str = "launcher.out";

/// `GPUDIBS_OUTPUT`, in the first attempt's folder.
pub const OUTPUT: &str = "output";
/// What `output/` held when `retry --resnapshot` followed this attempt.
pub const EARLIER_OUTPUT: &str = "earlier-output";
/// The copies of the attempt's artifacts, and the record of them.
pub const ARTIFACTS: &str = "artifacts";
pub const TAKEN: &str = "artifacts.json";
/// A digest for each file that the patterns matched before the attempt began.
pub(crate) const BASELINE: &str = ".artifacts-before";
/// A note from each job that wrote to one of this attempt's artifact paths, and ended first.
pub(crate) const OVERLAP_NOTES: &str = ".overlaps";
/// The copies of files that another job may have written.
pub const OVERLAPPED: &str = "overlapped";
/// The folders into which the job has been harvested.
pub(crate) const HARVESTS: &str = "harvests.json";

/// On a host without the shared disk: the claim that its supervisor offers.
pub const OFFER: &str = "offer.json";
/// Why results are still on such a host.
pub const OUTSTANDING: &str = "outstanding";
/// What the attempt wrote beside its code on such a host.
pub const LEFT_ON_HOST: &str = "left-on-host.json";

const RECORDS: &[&str] = &[
    SPEC,
    PUBLIC_SPEC,
    ENVIRONMENT,
    CLAIM,
    END,
    REASON,
    CHANGES,
    RESERVED,
    CANCEL,
    STATUS,
    PID,
    EXIT_CODE,
    STDOUT,
    STDERR,
    LOG_ORDER,
    STOPPING,
    STOP,
    REQUESTS,
    PREEMPTS,
    ROUNDS,
    NODES,
    NODE_ENDS,
    SCRIPT,
    USAGE,
    CODE,
    SENT,
    DEFERRED,
    BATCH_SCRIPT,
    SLURM_SCRIPT,
    SLURM_OUTPUT,
    BASHRC,
    ON_END_MARK,
    ON_END_LOG,
    CHOICE,
    TAKEN,
    BASELINE,
    OVERLAP_NOTES,
    HARVESTS,
    OFFER,
    OUTSTANDING,
    LEFT_ON_HOST,
    DRAFT_EXIT_CODE,
    ".pid",
    ".status",
];
const TEMPORARY_PREFIXES: [&str; 3] = [gpudibs_pool::DRAFT_PREFIX, ".incoming-", ".stands-"];

/// Whether a path inside an attempt's folder is gpudibs's own, and so no result.
pub fn is_record(name: &std::path::Path) -> bool {
    let first = name.iter().next().unwrap_or_default().to_string_lossy();
    RECORDS.contains(&&*first) || TEMPORARY_PREFIXES.iter().any(|prefix| first.starts_with(prefix))
}
