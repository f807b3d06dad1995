//! The options that say where a job may run.

use std::ffi::OsString;

use gpudibs_client::request::{GpuOptions, parse_gigabytes};
use gpudibs_policy::{Arch, Strategy, Vendor, Version, Wanted};

pub(super) const WHERE: &str = "Where it may run";

#[derive(Clone, clap::Args)]
pub struct GpuArgs {
    /// How many GPUs, on one host or on each of --nodes; 0 takes none and sees none [default for a new job: 1]
    #[arg(long, value_name = "N", help_heading = WHERE)]
    gpus: Option<OsString>,
    /// Only these hosts
    #[arg(long, value_name = "H[,H]", help_heading = WHERE)]
    host: Vec<String>,
    /// Not these hosts
    #[arg(long, value_name = "H[,H]", help_heading = WHERE)]
    exclude_host: Vec<String>,
    /// Also hosts without the shared disk: the code is sent there, and your environment is not
    #[arg(long, help_heading = WHERE)]
    sync: bool,
    /// Only models with this in their name, in any case
    #[arg(long, value_name = "TEXT", help_heading = WHERE)]
    gpu_model: Option<String>,
    /// Only GPUs of this vendor [default: the pool's, or nvidia]
    #[arg(long, value_name = "nvidia|amd|any", help_heading = WHERE)]
    vendor: Option<Wanted<Vendor>>,
    /// Only hosts with this processor type [default for a new job: this machine's]
    #[arg(long, value_name = "x86_64|aarch64|any", help_heading = WHERE)]
    arch: Option<Wanted<Arch>>,
    /// No NVIDIA GPU below this compute capability, such as 8.0
    #[arg(long, value_name = "VERSION", help_heading = WHERE)]
    min_compute: Option<Version>,
    /// No NVIDIA GPU whose driver is too old for this CUDA release, such as 12.4
    #[arg(long, value_name = "VERSION", help_heading = WHERE)]
    min_cuda: Option<Version>,
    /// These very GPUs, by index; with a smaller --gpus, that many of them
    #[arg(long, value_name = "0,1", value_delimiter = ',', help_heading = WHERE)]
    gpu_ids: Vec<u32>,
    /// The free memory that each GPU must have [default: the pool's, or 8]
    #[arg(long, value_name = "GB", value_parser = parse_gigabytes, help_heading = WHERE)]
    min_free_mem_gb: Option<u64>,
    /// Share each GPU with other sharing jobs, counting on this much of its memory; 0 shares none
    #[arg(long, value_name = "GB", value_parser = parse_gigabytes, help_heading = WHERE)]
    share: Option<u64>,
    /// The most load that a GPU may have [default: the pool's, or 10]
    #[arg(long, value_name = "PCT", value_parser = clap::value_parser!(u64).range(0..=100), help_heading = WHERE)]
    max_util: Option<u64>,
    /// Also take a GPU that has processes on it from outside gpudibs
    #[arg(long, help_heading = WHERE)]
    allow_proc: bool,
    /// Largest tier first, smallest GPU that fits, fullest host, or emptiest host
    #[arg(long, value_name = "capacity|fit|pack|spread", help_heading = WHERE)]
    strategy: Option<Strategy>,
}

impl From<GpuArgs> for GpuOptions {
    fn from(args: GpuArgs) -> GpuOptions {
        GpuOptions {
            gpus: args.gpus,
            host: args.host,
            exclude_host: args.exclude_host,
            sync: args.sync,
            gpu_model: args.gpu_model,
            vendor: args.vendor,
            arch: args.arch,
            min_compute: args.min_compute,
            min_cuda: args.min_cuda,
            gpu_ids: args.gpu_ids,
            min_free_mem_mb: args.min_free_mem_gb,
            share_mb: args.share,
            max_util: args.max_util,
            allow_proc: args.allow_proc,
            strategy: args.strategy,
        }
    }
}
