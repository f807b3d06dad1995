//! The options that say where a job may run, for `submit`, `run`, `retry` and `update`.

use std::ffi::{OsStr, OsString};

use gpudibs_policy::{Arch, InvalidValue, Strategy, Vendor, Version, Wanted, megabytes_in};

use crate::failure::{Failure, Result};

/// Each field is the option of `gpudibs submit` that has its name. Sizes are in megabytes.
#[derive(Clone, Default, PartialEq)]
pub struct GpuOptions {
    pub gpus: Option<OsString>,
    pub host: Vec<String>,
    pub exclude_host: Vec<String>,
    pub sync: bool,
    pub gpu_model: Option<String>,
    pub vendor: Option<Wanted<Vendor>>,
    pub arch: Option<Wanted<Arch>>,
    pub min_compute: Option<Version>,
    pub min_cuda: Option<Version>,
    pub gpu_ids: Vec<u32>,
    pub min_free_mem_mb: Option<u64>,
    pub share_mb: Option<u64>,
    pub max_util: Option<u64>,
    pub allow_proc: bool,
    pub strategy: Option<Strategy>,
}

/// Returns megabytes.
pub fn parse_gigabytes(text: &str) -> Result<u64, InvalidValue> {
    megabytes_in(
        text.trim()
            .trim_end_matches(['B', 'b'])
            .trim_end_matches(['G', 'g'])
            .parse()
            .map_err(|_| "give a number of gigabytes, such as 20 or 1.5")?,
    )
}

/// A number, or a product such as `4*2`. It is text until now, since it may have been a sweep's placeholder.
pub fn parse_count(text: &OsStr, of: &str, least: u32) -> Result<u32> {
    let product = text
        .to_string_lossy()
        .split('*')
        .try_fold(1u32, |product, factor| product.checked_mul(factor.trim().parse().ok()?));
    product
        .filter(|&count| count >= least)
        .ok_or_else(|| Failure::usage(format!("`{}` is not a number of {of}", text.display())))
}

impl GpuOptions {
    pub fn has_count(&self) -> bool {
        self.gpus.is_some()
    }

    /// Those that may hold a sweep's placeholders, beside the count.
    pub fn name_templates(&mut self) -> impl Iterator<Item = &mut String> {
        self.host.iter_mut().chain(&mut self.exclude_host).chain(&mut self.gpu_model)
    }
}
