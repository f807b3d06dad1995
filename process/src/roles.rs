//! The first argument by which the helper or the launcher is started in one of its roles.

/// Answers a launcher's requests.
pub const SERVE: &str = "serve";
pub const SUPERVISE: &str = "supervise";
pub const RUNNER: &str = "runner";
/// Run by cron after a reboot.
pub const AUTOSTART: &str = "autostart";
pub const ON_END: &str = "on-end";
/// The supervisor as the one command of a Slurm job.
pub const SLURM_JOB: &str = "slurm-job";
/// Probes a running job's cards for its supervisor.
pub const SAMPLE: &str = "sample";
/// Gives an interactive job its pseudo-terminal.
pub const TERMINAL: &str = "terminal";
/// The built-in probe, which may hang in the driver.
pub const READ_DRIVER: &str = "read-driver";
pub const CONDA_ACTIVATION: &str = "conda-activation";
/// Runs a job's command on one of several nodes.
pub const NODE: &str = "node";
/// Keeps the time limit of a job whose supervisor has died.
pub const WATCHDOG: &str = "watchdog";
pub const PREPARE: &str = "prepare";
/// On a further host of a job: waits until the first has done [`PREPARE`].
pub const AWAIT_PREPARED: &str = "await-prepared";
pub const IMPORT_PATHS: &str = "import-paths";
/// For a job with `--script`: the stand-ins for Slurm's programs, and what its further hosts run.
pub const SRUN: &str = "srun";
pub const SCONTROL: &str = "scontrol";
pub const SERVE_STEPS: &str = "serve-steps";
/// Runs a command of `gpudibs exec`, as a child of the job's supervisor.
pub const EXEC: &str = "exec";
/// The job of `doctor --jobs`. The UUID of the card that it is to see follows.
pub const CHECK_CUDA: &str = "check-cuda";
/// The same on AMD. The card's PCI address follows.
pub const CHECK_HIP: &str = "check-hip";
/// The launcher's one role: work that a command leaves to the background.
pub const BACKGROUND: &str = "background";

/// The roles that outlive the command which starts them. A job's end does not stop these.
pub const DETACHED: [&str; 6] = [SUPERVISE, SAMPLE, RUNNER, ON_END, WATCHDOG, BACKGROUND];
