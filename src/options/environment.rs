//! The options that say what a job's environment is.

use std::ffi::OsString;
use std::path::PathBuf;

use gpudibs_client::request::EnvironmentOptions;

const ENVIRONMENT: &str = "Its environment";

#[derive(Clone, clap::Args)]
pub struct EnvironmentArgs {
    /// Activate this conda, mamba or micromamba environment
    #[arg(long, value_name = "NAME|PREFIX", group = "activation", help_heading = ENVIRONMENT)]
    conda: Option<OsString>,
    /// Activate this venv, given by its folder or its activate script
    #[arg(long, value_name = "DIR", visible_alias = "venv-activate", group = "activation", help_heading = ENVIRONMENT)]
    venv: Option<PathBuf>,
    /// A name, a prefix, `conda run -n NAME true`, `conda run -p PREFIX true`, or else setup text
    #[arg(long, value_name = "X", group = "activation", help_heading = ENVIRONMENT)]
    conda_activate: Option<OsString>,
    /// Shell text to run before the activation, such as `module load cuda`
    #[arg(long, value_name = "SHELL TEXT", help_heading = ENVIRONMENT)]
    setup: Option<OsString>,
    /// Set a variable; without a value, pass on your own
    #[arg(long, value_name = "KEY[=VALUE]", help_heading = ENVIRONMENT)]
    env: Vec<OsString>,
    /// Start from the host's own environment, not from yours
    #[arg(long, help_heading = ENVIRONMENT)]
    clean_env: bool,
}

impl From<EnvironmentArgs> for EnvironmentOptions {
    fn from(args: EnvironmentArgs) -> EnvironmentOptions {
        EnvironmentOptions {
            conda: args.conda,
            venv: args.venv,
            conda_activate: args.conda_activate,
            setup: args.setup,
            env: args.env,
            clean_env: args.clean_env,
        }
    }
}
