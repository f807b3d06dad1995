//! The helper's command line.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, ExitCode};

use gpudibs_pool::ProbeSettings;

use crate::{conda, cuda_check, import_paths, on_end, prepare, probe, queue, serve, supervisor, terminal};

const HELP: &str = "\
The part of gpudibs that runs on a GPU host. gpudibs puts it into the pool and starts it itself.

Usage: gpudibs-remote probe
  Prints this machine's GPUs as JSON.

Example: gpudibs-remote probe | jq '.gpus[].memory_free_mb'
";

pub(crate) const SUPERVISE: &str = "supervise";
pub(crate) const RUNNER: &str = "runner";
/// The launcher answers to this word too, since it concludes the jobs that never started.
pub(crate) const ON_END: &str = "on-end";
pub const SLURM_JOB: &str = "slurm-job";
pub(crate) const SAMPLE: &str = "sample";
pub(crate) const TERMINAL: &str = "terminal";
pub(crate) const READ_DRIVER: &str = "read-driver";
pub(crate) const CONDA_ACTIVATION: &str = "conda-activation";

pub(crate) const NODE: &str = "node";
const WATCHDOG: &str = "watchdog";
/// The roles, of the helper or the launcher, that outlive the command which starts them.
pub(crate) const DETACHED: [&str; 7] = [SUPERVISE, SAMPLE, RUNNER, ON_END, WATCHDOG, "tend", "slurm-sender"];
pub(crate) const PREPARE: &str = "prepare";
pub(crate) const IMPORT_PATHS: &str = "import-paths";

pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let verb = arguments.first().and_then(|verb| verb.to_str()).unwrap_or_default();
    let outcome = match (verb, arguments.get(1..).unwrap_or_default()) {
        ("serve", []) => serve::serve().map_err(|error| error.to_string()),
        (SUPERVISE, []) => supervisor::main().map_err(|error| error.to_string()),
        (RUNNER, []) => queue::main().map_err(|error| error.to_string()),
        (ON_END, []) => on_end::main().map_err(|error| error.to_string()),
        (SLURM_JOB, [pool, tasks @ ..]) => match supervisor::in_slurm::main(Path::new(pool), tasks) {
            Ok(code) => std::process::exit(code),
            Err(error) => Err(format!("gpudibs: {error}")),
        },
        (SAMPLE, []) => supervisor::sample().map_err(|error| error.to_string()),
        (TERMINAL, [program, arguments @ ..]) => match terminal::run(program, arguments) {
            Ok(code) => std::process::exit(code),
            Err(error) => Err(format!("gpudibs: {error}")),
        },
        (NODE, [program, arguments @ ..]) => match supervisor::node::run(program, arguments) {
            Ok(code) => std::process::exit(code),
            Err(error) => Err(format!("gpudibs: {error}")),
        },
        (WATCHDOG, [pool, job_dir]) => {
            supervisor::watchdog::keep_time_limit(Path::new(pool), Path::new(job_dir))
                .map_err(|error| error.to_string())
        }
        (cuda_check::VERB, [uuid]) => cuda_check::run(&uuid.to_string_lossy()),
        (READ_DRIVER, []) => probe::read_driver(print_json),
        (CONDA_ACTIVATION, [name, program @ ..]) => {
            conda::activation(name, program.first().map(Path::new)).and_then(|text| print(&text))
        }
        (PREPARE, [job_dir]) => {
            prepare::prepare(Path::new(job_dir)).map_err(|error| error.to_string()).and_then(|notes| {
                notes.iter().try_for_each(|note| print(format!("gpudibs: {note}\n").as_bytes()))
            })
        }
        (IMPORT_PATHS, [job_dir]) => import_paths::exports(Path::new(job_dir))
            .map_err(|error| error.to_string())
            .and_then(|text| print(&text)),
        ("probe", rest) if rest.iter().all(|flag| flag == "--json") => {
            probe::once(&ProbeSettings::default(), "localhost")
                .map_err(|error| error.to_string())
                .and_then(|report| print_json(&report))
        }
        ("--version" | "-V", []) => {
            print(concat!("gpudibs-remote ", env!("CARGO_PKG_VERSION"), "\n").as_bytes())
        }
        _ if arguments.iter().any(|flag| flag == "--help" || flag == "-h") => print(HELP.as_bytes()),
        _ => {
            let _ = io::stderr().write_all(HELP.as_bytes());
            return ExitCode::from(2);
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            let _ = writeln!(io::stderr(), "{why}");
            ExitCode::FAILURE
        }
    }
}

/// This same program, to be started in another role.
pub(crate) fn again_as(verb: &str) -> io::Result<Command> {
    let mut command = Command::new(own_path()?);
    command.arg(verb);
    Ok(command)
}

/// In a pool, the name tells the release.
pub(crate) fn helper_name() -> String {
    let path = own_path().unwrap_or_default();
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn print_json(report: &gpudibs_policy::Report) -> Result<(), String> {
    print(format!("{}\n", serde_json::to_string(report).map_err(|error| error.to_string())?).as_bytes())
}

fn print(bytes: &[u8]) -> Result<(), String> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.to_string()),
        _ => Ok(()),
    }
}

/// Two launchers may install the helper at once, and the second replaces the file with the same bytes. Linux then
/// marks the path of the first as deleted.
pub(crate) fn own_path() -> io::Result<std::path::PathBuf> {
    let path = std::env::current_exe()?;
    Ok(path.to_str().and_then(|text| text.strip_suffix(" (deleted)")).map_or(path.clone(), Into::into))
}
