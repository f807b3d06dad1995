//! The options that say where a job may run, for `submit`, `run` and `retry`.

use std::ffi::{OsStr, OsString};

use gpudibs_policy::{Needs, Strategy, count, megabytes_in};

use super::masks;
use crate::context::Context;
use crate::failure::{Failure, Result};

const WHERE: &str = "Where it may run";

#[derive(Clone, clap::Args)]
pub struct GpuOptions {
    /// How many GPUs, all on one host; 0 takes none and sees none [default for a new job: 1]
    #[arg(long, value_name = "N", help_heading = WHERE)]
    pub(super) gpus: Option<OsString>,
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
    /// These very cards, by index; with a smaller --gpus, that many of them
    #[arg(long, value_name = "0,1", value_delimiter = ',', help_heading = WHERE)]
    gpu_ids: Vec<u32>,
    /// The free memory that each card must have [default: the pool's, or 8]
    #[arg(long, value_name = "GB", value_parser = gigabytes, help_heading = WHERE)]
    min_free_mem_gb: Option<u64>,
    /// Share each card with other sharing jobs, counting on this much of its memory; 0 shares none
    #[arg(long, value_name = "GB", value_parser = gigabytes, help_heading = WHERE)]
    share: Option<u64>,
    /// The most load that a card may have [default: the pool's, or 10]
    #[arg(long, value_name = "PCT", value_parser = clap::value_parser!(u64).range(0..=100), help_heading = WHERE)]
    max_util: Option<u64>,
    /// Also take a card that has processes on it from outside gpudibs
    #[arg(long, help_heading = WHERE)]
    allow_proc: bool,
    /// Largest tier first, smallest GPU that fits, fullest host, or emptiest host
    #[arg(long, value_name = "capacity|fit|pack|spread", help_heading = WHERE)]
    strategy: Option<Strategy>,
}

fn gigabytes(text: &str) -> Result<u64, String> {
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

    fn check_for_slurm(&self) -> Result<()> {
        const WHOLE: &str = "Slurm hands out whole, unused cards";
        let given = [
            (!self.gpu_ids.is_empty(), "--gpu-ids", "Slurm picks the cards"),
            (self.strategy.is_some(), "--strategy", "Slurm picks the cards"),
            (
                self.min_free_mem_gb.is_some(),
                "--min-free-mem-gb",
                "Slurm knows cards by type; use --gpu-model or --partition",
            ),
            (self.sync, "--sync", "its nodes have the shared disk"),
            (self.share.is_some(), "--share", WHOLE),
            (self.max_util.is_some(), "--max-util", WHOLE),
            (self.allow_proc, "--allow-proc", WHOLE),
        ];
        given
            .into_iter()
            .find(|(is_given, ..)| *is_given)
            .map_or(Ok(()), |(_, option, why)| Err(crate::slurm::refuse(option, why)))
    }

    /// What is not given stays as it is in `old`.
    pub fn applied_to(&self, old: &Needs, context: &Context) -> Result<Needs> {
        let mut gpu_ids = self.gpu_ids.clone();
        gpu_ids.sort();
        gpu_ids.dedup();
        if context.is_slurm() {
            self.check_for_slurm()?;
        }
        let number = |text: &OsString| {
            parse_count(text, "GPUs", 0)
                .map_err(|failure| failure.hint("to name cards, use --gpu-ids or --gpu-model"))
        };
        let gpus: u32 = self.gpus.as_ref().map(number).transpose()?.unwrap_or(if gpu_ids.is_empty() {
            old.gpus
        } else {
            gpu_ids.len() as u32
        });
        if gpu_ids.is_empty() {
            gpu_ids = old.gpu_ids.clone();
        }
        if !gpu_ids.is_empty() && !(1..=gpu_ids.len()).contains(&(gpus as usize)) {
            return Err(Failure::usage(format!(
                "--gpus is {gpus}, but --gpu-ids names {}",
                count(gpu_ids.len(), "card")
            ))
            .hint("leave out --gpus"));
        }
        if let Some(most) = context.pool.settings.limits.gpus_per_user.filter(|&most| gpus > most) {
            return Err(Failure::usage(format!(
                "the job needs {gpus} GPUs, and the pool allows {most} per user"
            ))
            .hint("ask for less, or ask the pool's owner to raise limits.gpus_per_user"));
        }
        let share_mb = self.share.or(old.share_mb).filter(|&mb| mb > 0);
        if share_mb.is_some() && gpus == 0 {
            return Err(Failure::usage("--share needs a GPU to share"));
        }
        let hosts = |given: &[String], old: &[String]| {
            if given.is_empty() { Ok(old.to_vec()) } else { context.hosts_named(given) }
        };
        let all = &context.pool.settings.hosts;
        Ok(Needs {
            sync: self.sync || old.sync || (!all.is_empty() && all.iter().all(|host| !host.shared)),
            gpus,
            hosts: hosts(&self.host, &old.hosts)?,
            exclude_hosts: hosts(&self.exclude_host, &old.exclude_hosts)?,
            gpu_model: self
                .gpu_model
                .as_deref()
                .or(old.gpu_model.as_deref())
                .map(|model| model.trim().into()),
            gpu_ids,
            share_mb,
            min_free_mem_mb: self.min_free_mem_gb.or(old.min_free_mem_mb),
            max_util: self.max_util.or(old.max_util),
            allow_proc: self.allow_proc || old.allow_proc,
            strategy: self.strategy.or(old.strategy),
            outgrown_mb: None,
            visible: masks::inherited(context, gpus)?.unwrap_or_else(|| old.visible.clone()),
        })
    }
}
