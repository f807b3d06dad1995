//! From the options that say where a job may run to its needs.

use std::ffi::OsString;

use gpudibs_jobs::{SlurmAsk, Spec};
use gpudibs_policy::{Arch, Needs, Vendor, Wanted, count};

use super::checks::check_gpus_per_user;
use super::masks;
use crate::backend::Feature;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::request::{GpuOptions, ResourceOptions, parse_count};

/// What a job asks for by these options. What they leave out stays as it is in `old`, the spec of an earlier attempt.
pub fn needs_and_resources(
    client: &Client,
    gpus: &GpuOptions,
    resources: &ResourceOptions,
    old: Option<&Spec>,
) -> Result<(Needs, Option<SlurmAsk>)> {
    let mut needs = old.map_or_else(|| of_a_new_job(client, gpus), |old| old.needs.clone());
    needs.preemptible = resources.preemptible.unwrap_or(needs.preemptible);
    let mut needs = gpus.applied_to(&needs, client)?;
    let slurm = client.backend.resolve_resources(
        resources,
        old.and_then(|old| old.slurm.as_ref()),
        &mut needs,
        gpus.has_count(),
    )?;
    check_gpus_per_user(client, &needs)?;
    Ok((needs, slurm))
}

/// The submitter's environment is built for the submitter's processor type.
fn of_a_new_job(client: &Client, options: &GpuOptions) -> Needs {
    let arch = client.backend.require(Feature::Hardware).ok().map(|()| Wanted::Only(Arch::own()));
    let vendor = options.vendor.is_none().then(|| client.backend.default_vendor());
    Needs {
        arch,
        vendor: vendor.filter(|&vendor| vendor != Vendor::Nvidia).map(Wanted::Only),
        ..Needs::default()
    }
}

impl GpuOptions {
    /// What these options alone ask for, as for a booking.
    pub(crate) fn needs(&self, client: &Client) -> Result<Needs> {
        let needs = self.applied_to(&of_a_new_job(client, self), client)?;
        check_gpus_per_user(client, &needs).map(|()| needs)
    }

    /// The needs that these options ask for. What they leave out stays as it is in `old`.
    fn applied_to(&self, old: &Needs, client: &Client) -> Result<Needs> {
        let mut gpu_ids = self.gpu_ids.clone();
        gpu_ids.sort();
        gpu_ids.dedup();
        self.features().try_for_each(|feature| client.backend.require(feature))?;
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

        let share_mb = self.share_mb.or(old.share_mb).filter(|&mb| mb > 0);
        if share_mb.is_some() && gpus == 0 {
            return Err(Failure::usage("--share needs a GPU to share"));
        }
        let hosts = |given: &[String], old: &[String]| {
            if given.is_empty() { Ok(old.to_vec()) } else { client.hosts_named(given) }
        };
        let all = &client.pool.settings.hosts;
        Ok(Needs {
            failed_on: Vec::new(),
            sync: self.sync || old.sync || (!all.is_empty() && all.iter().all(|host| !host.shared)),
            gpus,
            hosts: hosts(&self.host, &old.hosts)?,
            exclude_hosts: hosts(&self.exclude_host, &old.exclude_hosts)?,
            gpu_model: self
                .gpu_model
                .as_deref()
                .or(old.gpu_model.as_deref())
                .map(|model| model.trim().into()),
            vendor: self.vendor.or(old.vendor),
            arch: self.arch.or(old.arch),
            min_compute: self.min_compute.or(old.min_compute),
            min_cuda: self.min_cuda.or(old.min_cuda),
            gpu_ids,
            share_mb,
            min_free_mem_mb: self.min_free_mem_mb.or(old.min_free_mem_mb),
            max_util: self.max_util.or(old.max_util),
            allow_proc: self.allow_proc || old.allow_proc,
            strategy: self.strategy.or(old.strategy),
            outgrown_mb: None,
            visible: masks::inherited(client, gpus)?.unwrap_or_else(|| old.visible.clone()),
            visible_to_rocm: masks::inherited_by_rocm(client, gpus).or_else(|| old.visible_to_rocm.clone()),
            ..old.clone()
        })
    }

    fn features(&self) -> impl Iterator<Item = Feature> {
        let used = [
            (!self.gpu_ids.is_empty(), Feature::GpuIds),
            (self.vendor.is_some() || self.arch.is_some(), Feature::Hardware),
            (self.min_compute.or(self.min_cuda).is_some(), Feature::Hardware),
            (self.strategy.is_some(), Feature::Strategy),
            (self.min_free_mem_mb.is_some(), Feature::MinFreeMemory),
            (self.sync, Feature::Sync),
            (self.share_mb.is_some(), Feature::Share),
            (self.max_util.is_some(), Feature::MaxUtil),
            (self.allow_proc, Feature::AllowProc),
        ];
        used.into_iter().filter_map(|(is_used, feature)| is_used.then_some(feature))
    }
}
