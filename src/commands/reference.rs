//! `gpudibs reference`: the manual's page of commands, or the man pages, from the definitions that `--help` has.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::{Arg, Command};
use gpudibs_client::failure::Result;
use gpudibs_pool::WithPath;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Write man pages into this folder
    #[arg(long, value_name = "DIR")]
    man: Option<PathBuf>,
}

pub fn run(definitions: Command, args: &Args) -> Result<u8> {
    match &args.man {
        Some(folder) => clap_mangen::generate_to(definitions, folder).with_path("write into", folder)?,
        None => output::styled(&page(definitions))?,
    }
    Ok(0)
}

fn page(definitions: Command) -> String {
    let mut top = definitions.disable_help_subcommand(true);
    top.build();
    let mut page =
        String::from("# Commands\n\n`gpudibs reference` writes this page from what `--help` says.\n\n");
    page += &table("Every command", top.get_arguments().filter(|option| option.is_global_set()));
    page += &after_help(&top);
    // A group of options is spelt out only once.
    let mut first_with = HashMap::new();
    for command in top.get_subcommands().filter(|command| !command.is_hide_set()) {
        let (name, usage) = (command.get_name(), command.clone().render_usage().to_string());
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        page += &format!("## {name}\n\n{about}.\n\n`{}`\n\n", usage.trim_start_matches("Usage: "));
        let is_shown = |it: &&Arg| !it.is_hide_set() && !it.is_global_set() && it.get_id() != "help";
        let mut headings = Vec::new();
        for heading in command.get_arguments().filter(is_shown).map(Arg::get_help_heading) {
            if !headings.contains(&heading) {
                headings.push(heading);
            }
        }
        for heading in headings {
            let options =
                command.get_arguments().filter(is_shown).filter(|it| it.get_help_heading() == heading);
            let (title, text) = (heading.unwrap_or("Options"), table(heading.unwrap_or("Options"), options));
            page += &match *first_with.entry(text.clone()).or_insert(name) {
                first if first == name => text,
                first => format!("{title}: as for [`{first}`](#{first}).\n\n"),
            };
        }
        page += &after_help(command);
    }
    page.trim_end().to_owned() + "\n"
}

fn table<'a>(title: &str, options: impl Iterator<Item = &'a Arg>) -> String {
    let row = |option: &Arg| {
        let short = option.get_short().filter(|_| option.get_long().is_some()).map(|it| format!("-{it}, "));
        let help = option.get_help().map(ToString::to_string).unwrap_or_default();
        let defaults = option.get_default_values().iter().filter(|_| option.get_action().takes_values());
        let defaults = String::from_iter(defaults.map(|value| format!(" [default: {}]", value.display())));
        let cells = [format!("`{}{option}`", short.unwrap_or_default()), help + &defaults];
        format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
    };
    format!("| {title} | |\n|---|---|\n{}\n", String::from_iter(options.map(row)))
}

/// Its examples become a block of code.
fn after_help(command: &Command) -> String {
    let paragraph = |text: &str| match text.split_once(":\n") {
        Some(("Example" | "Examples", lines)) => {
            format!(
                "```sh\n{}```\n\n",
                String::from_iter(lines.lines().map(|line| format!("{}\n", line.trim())))
            )
        }
        _ => format!("{text}\n\n"),
    };
    command
        .get_after_help()
        .map(|help| help.to_string().split("\n\n").map(paragraph).collect())
        .unwrap_or_default()
}
