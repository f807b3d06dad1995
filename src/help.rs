//! How the help is laid out: the commands in groups, and a short `-h` for those that submit.

use clap::{Arg, Command};

/// Every command that is not hidden is in one group.
const GROUPS: [(&str, &[&str]); 8] = [
    ("Start here", &["submit", "ls", "logs", "cancel", "gpus"]),
    ("Run jobs", &["run", "shell", "batch", "trust"]),
    ("Follow a job", &["show", "wait", "exec", "forward", "top"]),
    ("Change jobs", &["update", "retry", "requeue", "hold", "release", "priority"]),
    ("Results", &["results", "harvest", "prune"]),
    ("Share the GPUs", &["book", "bookings", "unbook", "advise", "usage"]),
    ("Look after the pool", &["init", "doctor", "locks", "clean-locks", "end-rest", "autostart"]),
    ("For shells, scripts and agents", &["completions", "events", "schema", "skill"]),
];

/// What `-h` lists for the commands that submit, each in a line that fits a narrow terminal.
const FIRST_OPTIONS: [(&str, &str); 12] = [
    ("cmd", "Shell text, in place of a program"),
    ("name", "The job's name"),
    ("gpus", "How many GPUs [default: 1]"),
    ("min_free_mem_gb", "The free memory that each GPU must have"),
    ("time", "End the job after this long, such as 90m"),
    ("conda", "Activate this conda environment"),
    ("snapshot", "Run from a copy of the code as it is now"),
    ("sweep", "One job for each value of {KEY}"),
    ("after_ok", "Start once that job has completed"),
    ("script", "Run a script for Slurm"),
    ("forward", "Bring a port of the job to this machine"),
    ("dry_run", "Show the choice, and start nothing"),
];

pub fn arrange(top: Command) -> Command {
    let (styles, mut listing) = (top.get_styles().clone(), String::new());
    let (header, literal) = (styles.get_header(), styles.get_literal());
    for (title, names) in GROUPS {
        let row = |name: &&str| {
            let about = top.find_subcommand(name).and_then(Command::get_about).map(ToString::to_string);
            format!("  {literal}{name:13}{literal:#}{}\n", about.unwrap_or_default())
        };
        listing += &format!("{header}{title}:{header:#}\n{}\n", String::from_iter(names.iter().map(row)));
    }
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{listing}{header}Options:{header:#}\n{{options}}{{after-help}}"
    );
    top.help_template(template)
}

/// For `-h`: leaves only the options that most jobs need. Unlike `--help`, it fits on one screen.
pub fn shorten(command: Command) -> Command {
    let shortened = |option: Arg| match FIRST_OPTIONS.iter().position(|(id, _)| option.get_id() == id) {
        Some(at) => {
            let value =
                option.get_value_names().and_then(|names| Some(names.first()?.split('|').next()?.to_owned()));
            let option = value.into_iter().fold(option, Arg::value_name);
            option.help(FIRST_OPTIONS[at].1).help_heading(None).display_order(at)
        }
        None if option.is_positional() => option,
        None => option.hide(true),
    };
    let example = command.get_after_help().and_then(|text| {
        Some(format!(
            "Example:\n{}\n\n",
            text.to_string().lines().find(|line| line.starts_with("  gpudibs"))?
        ))
    });
    let more = format!("`gpudibs {} --help` lists all options.", command.get_name());
    let template = "{about}\n\n{usage-heading} {usage}\n\n{options}{after-help}";
    command.mut_args(shortened).help_template(template).after_help(example.unwrap_or_default() + &more)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_is_in_a_group() {
        let top = crate::cli::Cli::command();
        let shown = top.get_subcommands().filter(|command| !command.is_hide_set()).map(Command::get_name);
        assert_eq!(
            BTreeSet::from_iter(shown),
            GROUPS.iter().flat_map(|(_, names)| *names).copied().collect()
        );
    }
}
