//! The helper's command line.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use gpudibs_jobs::{Attempt, conda, import_paths, on_end};
use gpudibs_policy::ProbeReport;
use gpudibs_pool::{ProbeSettings, variables};
use gpudibs_process::programs::{self, Program};
use gpudibs_process::roles;

use crate::probe::{self, DriverError};
use crate::slurm_script::{scontrol, srun, steps};
use crate::{attached, autostart, gpu_check, prepare, runner, serve, supervisor};

const HELP: &str = "\
The part of gpudibs that runs on a GPU host. gpudibs puts it into the pool and starts it itself.

Usage: gpudibs-remote probe
  Prints this machine's GPUs as JSON.

Example: gpudibs-remote probe | jq '.gpus[].memory_free_mb'
";

pub fn main() -> ExitCode {
    programs::identify_as(Program::Helper);
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let error = match run(&arguments) {
        Ok(code) => std::process::exit(code),
        Err(error) => error,
    };
    // These roles write into a job's own output, where the line must say whose it is.
    let is_in_job = arguments.first().is_some_and(|role| {
        [roles::SLURM_JOB, roles::TERMINAL, roles::NODE, roles::SRUN, roles::SCONTROL, roles::SERVE_STEPS]
            .iter()
            .any(|it| role == it)
    });
    // If standard error is closed, the exit code still tells.
    let _ = writeln!(io::stderr(), "{}{error}", if is_in_job { "gpudibs: " } else { "" });
    let has_no_driver = matches!(error.downcast_ref(), Some(DriverError::Absent));
    ExitCode::from(if has_no_driver { probe::NO_DRIVER } else { 1 })
}

/// Returns the exit code.
fn run(arguments: &[OsString]) -> Result<i32, Box<dyn Error>> {
    let role = arguments.first().and_then(|role| role.to_str()).unwrap_or_default();
    match (role, arguments.get(1..).unwrap_or_default()) {
        (roles::SERVE, []) => serve::serve()?,
        (roles::SUPERVISE, []) => supervisor::main()?,
        (roles::RUNNER, []) => runner::main()?,
        (roles::AUTOSTART, [pool, host]) => autostart::main(Path::new(pool), &host.to_string_lossy())?,
        (roles::ON_END, []) => on_end::main()?,
        (roles::SAMPLE, []) => supervisor::sample()?,
        (roles::SLURM_JOB, [pool, tasks @ ..]) => return supervisor::in_slurm::main(Path::new(pool), tasks),
        (roles::TERMINAL, [program, arguments @ ..]) => {
            return Ok(attached::shell::run(own_attempt()?.dir.path(), program, arguments)?);
        }
        (roles::EXEC, [job_dir, rank]) => {
            attached::exec::run(Path::new(job_dir), rank.to_string_lossy().parse()?)?
        }
        (roles::NODE, [program, arguments @ ..]) => {
            return supervisor::slurm_node::run(&own_attempt()?, program, arguments);
        }
        (roles::WATCHDOG, [pool, job_dir, rank]) => supervisor::watchdog::keep_time_limit(
            Path::new(pool),
            Path::new(job_dir),
            rank.to_string_lossy().parse()?,
        )?,
        (roles::SRUN, arguments) => return srun::run(&own_attempt()?, arguments),
        (roles::SCONTROL, arguments) => print(scontrol::run(&own_attempt()?, arguments)?.as_bytes())?,
        (roles::SERVE_STEPS, [rank]) => steps::serve(&own_attempt()?, rank.to_string_lossy().parse()?)?,
        (roles::CHECK_CUDA, [uuid]) => gpu_check::with_cuda(&uuid.to_string_lossy())?,
        (roles::CHECK_HIP, [address]) => gpu_check::with_hip(&address.to_string_lossy())?,
        (roles::READ_DRIVER, []) => probe::read_driver(print_json)?,
        (roles::CONDA_ACTIVATION, [name, program @ ..]) => {
            print(&conda::activation(name, program.first().map(Path::new))?)?
        }
        (roles::PREPARE, [job_dir]) => {
            for note in prepare::prepare(Path::new(job_dir))? {
                print(format!("gpudibs: {note}\n").as_bytes())?;
            }
        }
        (roles::AWAIT_PREPARED, [job_dir]) => prepare::await_prepared(Path::new(job_dir))?,
        (roles::IMPORT_PATHS, [job_dir]) => print(&import_paths::exports(Path::new(job_dir))?)?,
        ("probe", rest) if rest.iter().all(|flag| flag == "--json") => {
            print_json(&probe::once(&ProbeSettings::default(), "localhost")?)?
        }
        ("--version" | "-V", []) => {
            print(concat!("gpudibs-remote ", env!("CARGO_PKG_VERSION"), "\n").as_bytes())?
        }
        _ if arguments.iter().any(|flag| flag == "--help" || flag == "-h") => print(HELP.as_bytes())?,
        _ => return Ok(io::stderr().write_all(HELP.as_bytes()).map(|()| 2)?),
    }
    Ok(0)
}

/// For a role that runs inside a job.
fn own_attempt() -> Result<Attempt, Box<dyn Error>> {
    Ok(Attempt::at(&variables::path(variables::JOB_DIR).ok_or("this is no job")?)?)
}

fn print_json(report: &ProbeReport) -> io::Result<()> {
    print(format!("{}\n", serde_json::to_string(report)?).as_bytes())
}

fn print(bytes: &[u8]) -> io::Result<()> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}
