//! The options that choose among the defaults, and which options the user has typed.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use gpudibs_client::refusal_as_default;
use gpudibs_client::request::{DefaultOptions, OPTIONS};

/// It must come before the other options in its struct, which take their values out of what was parsed.
#[derive(Clone)]
pub struct DefaultArgs(pub DefaultOptions);

impl clap::Args for DefaultArgs {
    fn augment_args(command: Command) -> Command {
        let flag = |name: String| Arg::new(name.replace('-', "_")).long(name).action(ArgAction::SetTrue);
        let has_switch =
            |option: &&str| refusal_as_default(option).is_none() && !option.ends_with("preemptible");
        let switches = OPTIONS.iter().map(|(option, _)| *option).filter(has_switch);
        let profile = Arg::new("profile").long("profile").value_name("NAME");
        command
            .arg(profile.help("Take defaults from [profiles.NAME] in gpudibs.toml or your config.toml"))
            .arg(flag("no-defaults".into()).conflicts_with("profile").help(
                "Take no defaults from those files. --no-OPTION, such as --no-snapshot or --no-conda, turns off one",
            ))
            .args(switches.map(|option| flag(format!("no-{option}")).hide(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        DefaultArgs::augment_args(command)
    }
}

impl clap::FromArgMatches for DefaultArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<DefaultArgs, clap::Error> {
        let mut options = DefaultOptions {
            profile: matches.get_one("profile").cloned(),
            are_ignored: matches.get_flag("no_defaults"),
            ..DefaultOptions::default()
        };
        for id in matches.ids().map(clap::Id::as_str) {
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let (option, values) = (id.replace('_', "-"), matches.get_raw(id).into_iter().flatten());
            let is_flag = matches.try_get_one::<bool>(id).is_ok();
            match option.strip_prefix("no-").filter(|name| !["defaults", "preemptible"].contains(name)) {
                Some(turned_off) => options.note_given(turned_off, Vec::new()),
                None if is_flag => options.note_given(&option, vec![String::new()]),
                None => {
                    options.note_given(&option, values.map(|value| value.to_string_lossy().into()).collect())
                }
            }
        }
        Ok(DefaultArgs(options))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        DefaultArgs::from_arg_matches(matches).map(|new| *self = new)
    }
}
