//! `gpudibs completions`, and the answers that its scripts ask this program for.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use clap_complete::env::{Bash, EnvCompleter, Fish, Zsh};
use clap_complete::{ArgValueCompleter, CompleteEnv, CompletionCandidate};
use gpudibs_client::failure::Result;
use gpudibs_client::{Client, Silent, pool_path, select};
use gpudibs_jobs::{Batch, Status};
use gpudibs_pool::{account, text, variables};

use crate::output;

/// How many of the jobs that have ended are offered.
const RECENT: usize = 30;

#[derive(clap::Args)]
pub struct Args {
    /// The shell to print a script for
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Shell {
    Bash,
    Zsh,
    Fish,
}

pub fn run(args: &Args) -> Result<u8> {
    let shell: &dyn EnvCompleter = match args.shell {
        Shell::Bash => &Bash,
        Shell::Zsh => &Zsh,
        Shell::Fish => &Fish,
    };
    let mut script = Vec::new();
    output::written(shell.write_registration(
        variables::COMPLETE,
        "gpudibs",
        "gpudibs",
        "gpudibs",
        &mut script,
    ))?;
    if let Shell::Zsh = args.shell {
        // As a file on the fpath, it is first run for a completion that is under way.
        script.extend(b"\n[[ $funcstack[1] != _gpudibs ]] || _clap_dynamic_completer_gpudibs \"$@\"\n");
    }
    output::styled(&String::from_utf8_lossy(&script)).map(|()| 0)
}

/// If a script has started this process, answers it and exits.
pub fn answer_if_asked(definitions: fn() -> clap::Command) {
    let completed = |command: clap::Command| {
        let needs_unfinished =
            ["exec", "forward", "cancel", "requeue", "update"].contains(&command.get_name());
        command.mut_args(|option| with_names(option, needs_unfinished))
    };
    CompleteEnv::with_factory(|| definitions().mut_subcommands(completed))
        .var(variables::COMPLETE)
        .complete();
}

/// Each name, with a short description.
type Names = Vec<(String, String)>;

fn with_names(option: clap::Arg, needs_unfinished: bool) -> clap::Arg {
    let names: fn() -> Option<Names> =
        match option.get_value_names().and_then(|names| Some(names.first()?.as_str())) {
            _ if option.get_id() == "batch" => batches,
            _ if option.get_id() == "status" => {
                || Some(Status::ALL.map(|it| (it.to_string(), String::new())).into())
            }
            _ if option.get_id() == "force" || option.get_id().as_str().ends_with("host") => hosts,
            Some("JOB") if needs_unfinished => || jobs(0),
            Some("JOB") => || jobs(RECENT),
            _ => return option,
        };
    option.add(ArgValueCompleter::new(move |typed: &OsStr| {
        // It may be the last of a list.
        let typed = typed.to_string_lossy();
        let (before, start) = typed.split_at(typed.rfind(',').map_or(0, |at| at + 1));
        let names = names().unwrap_or_default().into_iter().filter(|(name, _)| name.starts_with(start));
        let offer = |(name, about): (String, String)| {
            CompletionCandidate::new(format!("{before}{name}"))
                .help((!about.is_empty()).then(|| text::printable(&about).into()))
        };
        names.map(offer).collect()
    }))
}

/// Those that wait or run, and so many that have ended.
fn jobs(ended: usize) -> Option<Names> {
    let jobs = select::current(&*pool()?, Some(&account::my_name()), ended).ok()?;
    let jobs = Vec::from_iter(jobs.iter().rev().filter(|job| !job.is_withdrawn()));
    let by_name = BTreeSet::from_iter(jobs.iter().map(|job| job.id().name()).chain(["last"]));
    let by_hex =
        jobs.iter().map(|job| (job.id().short().into(), format!("{}, {}", job.spec.job_name, job.status())));
    Some(by_name.into_iter().map(|name| (name.into(), String::new())).chain(by_hex).collect())
}

fn hosts() -> Option<Names> {
    let hosts = pool()?.pool.settings.hosts.clone().into_iter();
    Some(hosts.map(|host| (host.name, host.note.unwrap_or_default())).collect())
}

/// Only those that a shell would take as they are.
fn batches() -> Option<Names> {
    let batches = Batch::all(&pool()?.pool, &account::my_name()).ok()?;
    let names = BTreeSet::from_iter(batches.into_iter().map(|(_, about)| about.name));
    Some(
        names
            .into_iter()
            .filter(|name| gpudibs_jobs::placeholders::is_inert(name))
            .map(|name| (name, String::new()))
            .collect(),
    )
}

/// The pool of the line that is being typed. Nothing is made, and nothing said.
fn pool() -> Option<Client> {
    let words = Vec::from_iter(std::env::args_os().map(|word| word.to_string_lossy().into_owned()));
    let apart = words.iter().skip_while(|word| *word != "--pool").skip(1).find(|word| *word != "=");
    let flag =
        apart.map(String::as_str).or_else(|| words.iter().find_map(|word| word.strip_prefix("--pool=")));
    Client::open(&pool_path::find(flag.map(PathBuf::from)).ok()?, Arc::new(Silent)).ok()
}
