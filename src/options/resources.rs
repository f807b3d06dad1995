//! What a job asks for beside its cards.

use std::ffi::OsString;
use std::path::PathBuf;

use gpudibs_client::request::ResourceOptions;

use super::gpus::WHERE;

const SLURM: &str = "In a Slurm pool";

/// The options that `update` can change.
#[derive(Clone, clap::Args)]
pub struct ResourceArgs {
    /// Processors that are set aside for the job, and that it is pinned to [default: the pool's, or none]
    #[arg(long, value_name = "N", help_heading = WHERE)]
    cpus: Option<OsString>,
    /// RAM that is set aside for the job, such as 64G; above it, the job ends as oom [default: the pool's, or none]
    #[arg(long, value_name = "SIZE", help_heading = WHERE)]
    mem: Option<OsString>,
    /// Run on whatever nobody else wants, beyond limits and bookings; give way when it is wanted, and queue again
    #[arg(long, help_heading = WHERE)]
    preemptible: bool,
    /// For `update` and `retry`: be an ordinary job again
    #[arg(long, conflicts_with = "preemptible", help_heading = WHERE)]
    no_preemptible: bool,
}

impl From<ResourceArgs> for ResourceOptions {
    fn from(ResourceArgs { cpus, mem, preemptible, no_preemptible }: ResourceArgs) -> ResourceOptions {
        let preemptible = (preemptible || no_preemptible).then_some(preemptible);
        ResourceOptions { cpus, mem, preemptible, ..ResourceOptions::default() }
    }
}

/// Those, the nodes, and the options that only Slurm knows.
#[derive(Clone, clap::Args)]
pub struct AllResourceArgs {
    #[command(flatten)]
    common: ResourceArgs,
    /// The partition [default for each of these: under [slurm] in pool.toml]
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    partition: Option<String>,
    /// The quality of service
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    qos: Option<String>,
    /// The account to charge
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    account: Option<String>,

    /// Run the command once on each of this many hosts, with --gpus on each and what torchrun needs
    #[arg(long, value_name = "N", help_heading = WHERE)]
    nodes: Option<OsString>,
    /// The same, on as few hosts as hold this many GPUs. A count may be a product, such as 4*2
    #[arg(long, value_name = "N", help_heading = WHERE)]
    total_gpus: Option<OsString>,
    /// Anything else for sbatch, such as --sbatch-option=--constraint=a100
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, help_heading = SLURM)]
    sbatch_option: Vec<String>,
    /// A batch script with a line {run}, where the job goes
    #[arg(long, value_name = "FILE", help_heading = SLURM)]
    sbatch_template: Option<PathBuf>,
}

impl From<AllResourceArgs> for ResourceOptions {
    fn from(args: AllResourceArgs) -> ResourceOptions {
        ResourceOptions {
            partition: args.partition,
            qos: args.qos,
            account: args.account,

            nodes: args.nodes,
            total_gpus: args.total_gpus,
            sbatch_option: args.sbatch_option,
            sbatch_template: args.sbatch_template,
            ..args.common.into()
        }
    }
}
