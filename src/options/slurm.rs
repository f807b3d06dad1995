//! The options that only Slurm knows.

use std::ffi::OsString;
use std::path::PathBuf;

use gpudibs_client::request::SlurmOptions;

const SLURM: &str = "In a Slurm pool";

#[derive(Clone, clap::Args)]
pub struct SlurmArgs {
    /// The partition [default for each of these: under [slurm] in pool.toml]
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    partition: Option<String>,
    /// The quality of service
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    qos: Option<String>,
    /// The account to charge
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    account: Option<String>,
    /// Processors on each node
    #[arg(long, value_name = "N", help_heading = SLURM)]
    cpus: Option<OsString>,
    /// Memory on each node, such as 64G
    #[arg(long, value_name = "SIZE", help_heading = SLURM)]
    mem: Option<OsString>,
    /// Run the command once on each of this many nodes, with what torchrun needs
    #[arg(long, value_name = "N", help_heading = SLURM)]
    nodes: Option<OsString>,
    /// The same, on as few nodes as hold this many GPUs. A count may be a product, such as 4*2
    #[arg(long, value_name = "N", help_heading = SLURM)]
    total_gpus: Option<OsString>,
    /// Anything else for sbatch, such as --sbatch-option=--constraint=a100
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, help_heading = SLURM)]
    sbatch_option: Vec<String>,
    /// A batch script with a line {run}, where the job goes
    #[arg(long, value_name = "FILE", help_heading = SLURM)]
    sbatch_template: Option<PathBuf>,
}

impl From<SlurmArgs> for SlurmOptions {
    fn from(args: SlurmArgs) -> SlurmOptions {
        SlurmOptions {
            partition: args.partition,
            qos: args.qos,
            account: args.account,
            cpus: args.cpus,
            mem: args.mem,
            nodes: args.nodes,
            total_gpus: args.total_gpus,
            sbatch_option: args.sbatch_option,
            sbatch_template: args.sbatch_template,
        }
    }
}
