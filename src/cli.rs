//! The command line. Each command's own options are in its file under `commands/`.

use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, Parser, Subcommand};
use gpudibs_client::failure::{Failure, RUN_FAULT};
use gpudibs_client::refusals;
use gpudibs_pool::Timestamp;

use crate::commands::{
    advise, autostart, background, batch, book, bookings, cancel, clean_locks, completions, doctor, end_rest,
    events, exec, forward, gpus, harvest, init, logs, ls, prune, reference, reorder, requeue, results, retry,
    run, schema, shell, show, submit, top, trust, update, usage, wait,
};
use crate::{help, output};

/// Runs jobs on a lab's idle GPUs, with nothing but ssh and a shared folder.
#[derive(Parser)]
#[command(
    name = "gpudibs",
    version,
    max_term_width = 100,
    after_help = "Example:\n  gpudibs submit -- python train.py\n  gpudibs logs -f last\n\n\
        JOB is an id, a start of its hex part, a name, or `last`.\n\
        Exit status: 0 done, 1 failed, 2 wrong call or bad settings, 75 no GPU now."
)]
pub struct Cli {
    /// The pool's folder [default: $GPUDIBS_POOL, then `pool` in ~/.config/gpudibs/config.toml, then a personal pool]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Common options")]
    pub pool: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a job on the best idle GPU, or queue it, and print its id
    #[command(
        after_help = "Examples:\n  gpudibs submit -- python train.py --lr 3e-4\n  gpudibs submit --gpus 2 --conda torch --time 8h --cmd 'make data && torchrun train.py'\n  gpudibs submit --snapshot --sweep lr=0.1,0.01 --sweep seed=1..3 -- python train.py {lr} {seed}"
    )]
    Submit(submit::ManyArgs),
    /// Start a job, stream its output, and exit as it does
    #[command(
        after_help = "Ctrl-C cancels the job; a hang-up leaves it running. Exit status 125 is a fault of gpudibs.\n\nExamples:\n  gpudibs run -- python eval.py\n  gpudibs run --forward -- jupyter lab --no-browser --port {gpudibs.port}"
    )]
    Run(run::Args),
    /// Wait for a GPU, then open a shell on it, in this folder and environment
    #[command(
        after_help = "The GPU is released when the shell exits, or this terminal hangs up.\n\nExamples:\n  gpudibs shell --idle-timeout 1h\n  gpudibs shell --gpus 2 -- python -m pdb train.py"
    )]
    Shell(shell::Args),
    /// Submit a file of jobs; run again, only what is new
    #[command(
        after_help = "Examples:\n  gpudibs batch jobs.toml\n  gpudibs batch jobs.toml --watch --max-running 4"
    )]
    Batch(batch::Args),
    /// List your unfinished and recent jobs
    #[command(after_help = "Example:\n  gpudibs ls --status failed,oom")]
    Ls(ls::Args),
    /// Tell all about one job
    #[command(after_help = "Example:\n  gpudibs show last")]
    Show(show::Args),
    /// Print a job's output
    #[command(after_help = "Example:\n  gpudibs logs -f -n 20 train")]
    Logs(logs::Args),
    /// Run a command or a shell beside your running job, in its environment
    #[command(
        after_help = "GPUDIBS_PID is the job's main program. It exits as the command does, or with 125 for a fault of gpudibs.\n\nExamples:\n  gpudibs exec train\n  gpudibs exec train -- nvidia-smi\n  gpudibs exec train --cmd 'py-spy dump --pid $GPUDIBS_PID'"
    )]
    Exec(exec::Args),
    /// Bring a port of your running job to this machine, and print its address
    #[command(
        after_help = "It stays until the job ends, or Ctrl-C.\n\nExamples:\n  gpudibs forward tensorboard\n  gpudibs forward train 9000:6006"
    )]
    Forward(forward::Args),
    /// Wait for jobs to end
    #[command(
        after_help = "Exit status: 0 if all completed, or with --any all that have ended; 1 if not; 124 on time-out.\n\nExample:\n  gpudibs wait 9f3c 51be --timeout 2h"
    )]
    Wait(wait::Args),
    /// Print a line of JSON for each job, and another whenever its state changes
    #[command(
        after_help = "It ends when the jobs have. With none selected, it follows all your unfinished and new jobs until Ctrl-C.\n\nExample:\n  gpudibs events --batch train"
    )]
    Events(events::Args),
    /// End jobs, and every process that they started
    #[command(after_help = "Examples:\n  gpudibs cancel 9f3c\n  gpudibs cancel --status running")]
    Cancel(cancel::Args),
    /// Run jobs that have ended again, under the same ids
    #[command(
        after_help = "Examples:\n  gpudibs retry 9f3c\n  gpudibs retry --status oom --min-free-mem-gb 40"
    )]
    Retry(retry::Args),
    /// Stop running jobs gracefully, and queue their next attempts
    #[command(
        after_help = "Inside a job, it means that job, and the stop may begin before it returns.\n\nExample:\n  gpudibs requeue train"
    )]
    Requeue(requeue::Args),
    /// Change what waiting jobs ask for, or the time limit of running ones
    #[command(
        after_help = "A waiting job keeps its place in line.\n\nExamples:\n  gpudibs update train --time +12h\n  gpudibs update 9f3c --gpus 2 --mem 64G\n  gpudibs update --batch lr --max-running 8"
    )]
    Update(update::Args),
    /// Keep waiting jobs from starting
    #[command(after_help = "Example:\n  gpudibs hold --status queued")]
    Hold(reorder::Args),
    /// Let jobs that are on hold start
    #[command(after_help = "Example:\n  gpudibs release 9f3c")]
    Release(reorder::Args),
    /// Change the priority of waiting jobs
    #[command(after_help = "Example:\n  gpudibs priority 10 9f3c")]
    Priority(reorder::PriorityArgs),
    /// Print a row for each job, with its parameters, state and metrics
    #[command(
        after_help = "Without JOB, --status or --batch, it takes all your jobs.\n\nExamples:\n  gpudibs results train --sort loss\n  gpudibs results --batch train --from log.csv --mean-over seed --csv"
    )]
    Results(results::Args),
    /// Gather logs, records and results into a folder for each job
    #[command(
        after_help = "Without JOB, --status or --batch, it takes all your jobs. Exit status: 1 if a completed job's declared result is missing or has changed.\n\nExample:\n  gpudibs harvest --batch train --to results"
    )]
    Harvest(harvest::Args),
    /// Show every GPU, who is on it, and whether it is free
    #[command(
        after_help = "Examples:\n  gpudibs gpus\n  gpudibs gpus --long --host 'gpu[01-04]'\n  gpudibs gpus --free --cached"
    )]
    Gpus(gpus::Args),
    /// Watch the GPUs, the queue and a job's log, live
    #[command(
        after_help = "Keys: arrows select, tab switches to the hosts, / filters, c cancels, r retries, q quits.\n\nExample:\n  gpudibs top --interval 5s"
    )]
    Top(top::Args),
    /// Sum up GPU-hours by user, host and state, with idle time and waits
    #[command(after_help = "Examples:\n  gpudibs usage --since 30d --csv\n  gpudibs usage --html week.html")]
    Usage(usage::Args),
    /// Rank the GPUs for a job, by their state now and their last hours
    #[command(after_help = "Example:\n  gpudibs advise --gpus 2 --min-free-mem-gb 40")]
    Advise(advise::Args),
    /// Book GPUs for a time, and print the booking's id
    #[command(
        after_help = "Exit status: 75 if the time is taken; the next free slot is offered.\n\nExamples:\n  gpudibs book --gpus 2 --at 'tomorrow 09:00' --for 8h\n  gpudibs book --share 10 --for 2h --note demo"
    )]
    Book(book::Args),
    /// Draw the bookings on a timeline
    #[command(after_help = "Example:\n  gpudibs bookings --ahead 2d")]
    Bookings(bookings::Args),
    /// Give a booking back
    #[command(after_help = "Example:\n  gpudibs unbook 3fa1")]
    Unbook(bookings::UnbookArgs),
    /// Let a project's gpudibs.toml run text and pass variables, until it changes
    #[command(after_help = "Examples:\n  gpudibs trust\n  gpudibs trust --revoke ~/code/cloned")]
    Trust(trust::Args),
    /// Make a pool, and check its hosts
    #[command(
        after_help = "Examples:\n  gpudibs init /nfs/gpudibs 'gpu[01-16]' --group lab\n  gpudibs init /nfs/gpudibs --ssh-config --match 'gpu*'\n  gpudibs init ~/gpudibs --slurm"
    )]
    Init(init::Args),
    /// Check the pool and every host, and give the fix for each fault
    #[command(after_help = "Example:\n  gpudibs doctor")]
    Doctor(doctor::Args),
    /// List the GPU locks
    #[command(after_help = "Example:\n  gpudibs locks --json")]
    Locks,
    /// Remove stale locks, settle dead jobs and revive runners, on every host
    #[command(after_help = "Examples:\n  gpudibs clean-locks --dry-run\n  gpudibs clean-locks --force gpu03")]
    CleanLocks(clean_locks::Args),
    /// Use GPUs again that rest because your jobs have failed on them
    #[command(after_help = "Example:\n  gpudibs end-rest gpu03")]
    EndRest(end_rest::Args),
    /// Have each host take up your queue after a reboot, by a line in your crontab there
    #[command(after_help = "Examples:\n  gpudibs autostart\n  gpudibs autostart --remove")]
    Autostart(autostart::Args),
    /// Delete your old jobs and their code, but no result that exists nowhere else
    #[command(after_help = "Example:\n  gpudibs prune --older-than 30d")]
    Prune(prune::Args),
    /// Print a script that completes commands, options, jobs and hosts
    #[command(
        after_help = "Put one of these into your shell's start-up file:\n  `source <(gpudibs completions bash)`\n  `source <(gpudibs completions zsh)`\n  `gpudibs completions fish | source`\n\nExample:\n  gpudibs completions bash"
    )]
    Completions(completions::Args),
    /// Print the JSON Schema of an object that --json prints, or of a settings file
    #[command(after_help = "Examples:\n  gpudibs schema job\n  gpudibs schema pool.toml")]
    Schema(schema::Args),
    /// Print a SKILL.md that teaches a coding agent to use gpudibs
    #[command(after_help = "Save it where your agent looks for skills.\n\nExample:\n  gpudibs skill")]
    Skill,
    #[command(hide = true)]
    Reference(reference::Args),
    #[command(hide = true)]
    Background(background::Args),
    #[command(hide = true)]
    KeepInput,
}

const SUBMITTING: [&str; 3] = ["submit", "run", "shell"];

/// What people type who are used to other tools, and what does that here.
const ELSEWHERE: [(&[&str], &str); 9] = [
    (&["sbatch"], "`gpudibs submit --script FILE` runs a script for Slurm"),
    (&["attach", "sattach", "ssh"], "`gpudibs exec` opens a shell beside a running job"),
    (&["list", "ps", "queue", "squeue", "status", "jobs"], "`gpudibs ls` lists jobs"),
    (&["kill", "stop", "rm", "scancel"], "`gpudibs cancel` ends a job"),
    (&["info", "describe"], "`gpudibs show` tells of a job"),
    (&["hosts", "nodes", "sinfo", "smi"], "`gpudibs gpus` shows the hosts"),
    (&["join"], "to join a pool: export GPUDIBS_POOL=DIR"),
    (&["add", "start"], "`gpudibs submit` starts a job"),
    (&["--all"], "select jobs by their states, as in --status queued,starting,running"),
];

/// clap's own tip for an unknown option is to pass it after `--`, which is seldom what was meant.
fn suggest(error: &mut clap::Error) {
    let typed = error
        .get(ContextKind::InvalidSubcommand)
        .or(error.get(ContextKind::InvalidArg))
        .map(ToString::to_string);
    if !std::env::args_os().any(|word| SUBMITTING.iter().any(|verb| word == *verb)) {
        error.remove(ContextKind::Suggested);
    }
    if let Some(ContextValue::Strings(mut names)) = error.remove(ContextKind::SuggestedSubcommand) {
        let command = Cli::command();
        names.retain(|name| command.find_subcommand(name).is_some_and(|found| !found.is_hide_set()));
        if !names.is_empty() {
            error.insert(ContextKind::SuggestedSubcommand, ContextValue::Strings(names));
        }
    }
    if let Some((_, tip)) =
        ELSEWHERE.iter().find(|(words, _)| typed.as_deref().is_some_and(|word| words.contains(&word)))
    {
        error.remove(ContextKind::SuggestedSubcommand);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![(*tip).into()]));
    }
}

/// clap's message has the cause in its first paragraph, and may have a tip.
fn as_failure(error: &clap::Error) -> Failure {
    let text = error.render().to_string();
    let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    let tip = text.lines().find_map(|line| line.trim_start().strip_prefix("tip: "));
    Failure {
        hint: tip.map(Into::into),
        ..Failure::usage(Vec::from_iter(cause.lines().map(str::trim)).join(" "))
    }
}

fn has_option(name: &str) -> bool {
    std::env::args_os().take_while(|word| word != "--").any(|word| word == name)
}

/// It is built only when help is asked for, so that no other call pays for it.
fn with_help_laid_out() -> clap::Command {
    let top = help::arrange(Cli::command());
    match SUBMITTING.into_iter().find(|verb| has_option(verb) && has_option("-h")) {
        Some(verb) => top.mut_args(|common| common.hide(true)).mut_subcommand(verb, help::shorten),
        None => top,
    }
}

pub fn parse() -> Cli {
    Cli::try_parse().unwrap_or_else(|mut error| {
        if matches!(
            error.kind(),
            ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        ) {
            error = with_help_laid_out().try_get_matches().err().unwrap_or(error);
        }
        suggest(&mut error);
        // There is nowhere else to report that standard error is closed.
        let _ = error.print();
        if error.use_stderr() && has_option("--json") {
            output::report_as_json(&as_failure(&error));
        }
        // A wrong call of `run` must not look like a job that exited with 2.
        let lenient = Cli::command().ignore_errors(true).try_get_matches();
        let verb = lenient.as_ref().ok().and_then(|matches| matches.subcommand_name());
        let is_run = matches!(verb, Some("run" | "shell"));
        if error.use_stderr() && (is_run || matches!(verb, Some("submit" | "batch"))) {
            note_refusal(
                lenient.as_ref().ok().and_then(|matches| matches.get_one::<PathBuf>("pool").cloned()),
                Timestamp::now(),
            );
        }
        std::process::exit(if (is_run || verb == Some("exec")) && error.use_stderr() {
            RUN_FAULT.into()
        } else {
            error.exit_code()
        })
    })
}

/// Has the pool remember that a submit was refused, unless it was only a trial.
pub fn note_refusal(pool: Option<PathBuf>, began_at: Timestamp) {
    if !has_option("--dry-run") && !has_option("--check") {
        refusals::note(pool, began_at);
    }
}
