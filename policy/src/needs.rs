//! What a job asks for, what the pool's owner has set, and the two combined.

use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::invalid_value::InvalidValue;
use crate::{Amount, Arch, Gpu, Vendor, Version, Wanted};

const DEFAULT_MIN_FREE_MB: u64 = 8 * 1024;
/// Up to this much stays in use on a card that nobody has.
pub(crate) const NEVER_FREE_MB: u64 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// The largest tier first.
    #[default]
    Capacity,
    /// The smallest GPU that fits.
    Fit,
    /// The host with the fewest free GPUs.
    Pack,
    /// The host with the most free GPUs.
    Spread,
}

impl FromStr for Strategy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "capacity" => Ok(Self::Capacity),
            "fit" => Ok(Self::Fit),
            "pack" => Ok(Self::Pack),
            "spread" => Ok(Self::Spread),
            _ => Err("the strategies are capacity, fit, pack and spread"),
        }
    }
}

/// What a job asks for. `None` leaves the matter to the pool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    /// On each of its hosts.
    pub gpus: u32,
    /// On a lab's own hosts: how many it runs on. If it is set, even to 1, each is told its rank.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exclude_hosts: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_model: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    /// `None` is NVIDIA.
    pub vendor: Option<Wanted<Vendor>>,
    /// On a lab's own hosts, a submit fills in its own unless the user names one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arch: Option<Wanted<Arch>>,
    /// For NVIDIA's cards: the least compute capability, and the CUDA release that the driver must support.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_compute: Option<Version>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_cuda: Option<Version>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpu_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_free_mem_mb: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_util: Option<u64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub allow_proc: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,
    /// The job shares its cards, and counts on this much memory on each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_mb: Option<u64>,
    /// The size of a card on which an earlier attempt ran out of memory. It takes none smaller, and prefers a larger.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outgrown_mb: Option<u64>,
    /// The UUIDs of the cards on which earlier attempts have failed. It prefers any other, and then another host.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failed_on: Vec<String>,
    /// The entries of the submitter's `CUDA_VISIBLE_DEVICES`, each an index or the start of a UUID. The job takes no
    /// other card.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub visible: Vec<String>,
    /// The same for AMD's cards, by [`Gpu::rocr_index`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub visible_to_rocm: Option<Vec<u32>>,
    /// It may go to any host without the shared disk, and not only to one that it names.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sync: bool,
    /// It runs only on what no other job wants, and gives way.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub preemptible: bool,
    /// On a lab's own hosts. Zero asks for none, whatever the pool's default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<u32>,
    /// The same, of the host's memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mb: Option<u64>,
}

impl Default for Needs {
    fn default() -> Self {
        Needs {
            gpus: 1,
            nodes: None,
            hosts: Vec::new(),
            exclude_hosts: Vec::new(),
            gpu_model: None,
            vendor: None,
            arch: None,
            min_compute: None,
            min_cuda: None,
            gpu_ids: Vec::new(),
            min_free_mem_mb: None,
            max_util: None,
            allow_proc: false,
            strategy: None,
            share_mb: None,
            outgrown_mb: None,
            failed_on: Vec::new(),
            visible: Vec::new(),
            visible_to_rocm: None,
            sync: false,
            preemptible: false,
            cpus: None,
            memory_mb: None,
        }
    }
}

impl Needs {
    /// Whether the job could start on a host that has no [card to give](crate::HostView::has_card_to_give).
    pub fn may_fit_a_full_host(&self) -> bool {
        self.gpus == 0 || self.allow_proc || self.max_util.is_some()
    }

    /// How many GPUs count against its user's limit, and in fair share.
    pub fn counted_gpus(&self) -> u32 {
        if self.preemptible { 0 } else { self.total_gpus() }
    }

    pub fn total_gpus(&self) -> u32 {
        self.gpus.saturating_mul(self.nodes.unwrap_or(1))
    }

    pub fn host_count(&self) -> usize {
        self.nodes.unwrap_or(1) as usize
    }

    pub fn spans_hosts(&self) -> bool {
        self.host_count() > 1
    }

    /// Whether the same cards suit both, whichever each prefers.
    pub fn fits_like(&self, other: &Needs) -> bool {
        *self == Needs { failed_on: self.failed_on.clone(), ..other.clone() }
    }

    pub fn allows_host(&self, host: &str) -> bool {
        let among = |names: &[String]| names.iter().any(|name| name == host);
        (self.hosts.is_empty() || among(&self.hosts)) && !among(&self.exclude_hosts)
    }
}

/// A size that the user gave in GB, which are 1024 MB each, as `nvidia-smi` counts.
pub fn megabytes_in(gigabytes: f64) -> Result<u64, InvalidValue> {
    if !(0.0..=1e6).contains(&gigabytes) {
        return Err(format!("{gigabytes} is not a number of gigabytes from 0 to a million").into());
    }
    Ok((gigabytes * 1024.0).round() as u64)
}

/// The pool's settings that bear on the choice of a card.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    /// `None` is the default of 8 GB, which a pool of small cards waives.
    pub min_free_mem_mb: Option<u64>,
    pub max_used_mem_mb: u64,
    pub max_util: u64,
    /// The least memory of each tier but the last, in any order.
    pub tiers_mb: Vec<u64>,
    pub strategy: Strategy,
    /// What a submit fills in for a job that names none.
    pub vendor: Option<Vendor>,
    /// A vendor whose cards in the pool are all too small for the default of `min_free_mem_mb`.
    pub small_vendor: Option<Vendor>,
    /// For a job of a release that did not record its processor type. That was x86-64, if the pool has such a host.
    pub arch: Wanted<Arch>,
    pub sharing: SharingRules,
    /// How long a job without a time limit is taken to run, when a booking lies ahead.
    pub assumed_time: Duration,
    /// What a job without `--cpus` or `--mem` is promised for each of its GPUs.
    pub per_gpu: Amount,
}

impl Default for Rules {
    fn default() -> Self {
        Rules {
            min_free_mem_mb: None,
            max_used_mem_mb: 1024,
            max_util: 10,
            tiers_mb: vec![46_000, 22_000],
            strategy: Strategy::Capacity,
            small_vendor: None,
            vendor: None,
            arch: Wanted::Only(Arch::X86_64),
            sharing: SharingRules::default(),
            assumed_time: Duration::from_secs(24 * 3600),
            per_gpu: Amount::default(),
        }
    }
}

impl Rules {
    /// These rules for a pool whose hosts have these processor types.
    pub fn for_archs(&self, archs: &[Arch]) -> Rules {
        let has_usual_arch = archs.is_empty() || archs.contains(&Arch::X86_64);
        Rules { arch: if has_usual_arch { self.arch } else { Wanted::Any }, ..self.clone() }
    }

    /// These rules for a pool that has exactly these cards.
    pub fn for_cards<'a>(&self, cards: impl IntoIterator<Item = &'a Gpu>) -> Rules {
        let cards = Vec::from_iter(cards.into_iter().filter(|gpu| !gpu.mig && !gpu.integrated));
        let are_small = |vendor: Option<Vendor>| {
            let own = cards.iter().filter(|gpu| vendor.is_none_or(|vendor| gpu.vendor == vendor));
            // A card of exactly 8 GB never has all of it free.
            own.filter_map(|gpu| gpu.ceiling_mb())
                .max()
                .is_some_and(|mb| mb <= DEFAULT_MIN_FREE_MB + NEVER_FREE_MB)
        };
        Rules {
            min_free_mem_mb: self.min_free_mem_mb.or(are_small(None).then_some(0)),
            small_vendor: [Vendor::Nvidia, Vendor::Amd].into_iter().find(|&vendor| are_small(Some(vendor))),
            ..self.clone()
        }
    }
}

/// A job's needs under a pool's rules.
#[derive(Clone, Copy, Debug)]
pub struct Criteria<'a> {
    pub needs: &'a Needs,
    pub rules: &'a Rules,
    /// Who asks, and for how long. Without an asker, bookings are ignored.
    pub asker: Option<Asker<'a>>,
}

impl<'a> Criteria<'a> {
    pub fn new(needs: &'a Needs, rules: &'a Rules) -> Criteria<'a> {
        Criteria { needs, rules, asker: None }
    }

    pub fn by(self, asker: Asker<'a>) -> Criteria<'a> {
        Criteria { asker: Some(asker), ..self }
    }

    pub fn min_free_mb(&self) -> u64 {
        let set = self.needs.min_free_mem_mb.or(self.needs.share_mb).or(self.rules.min_free_mem_mb);
        let is_waived = self.rules.small_vendor.is_some_and(|vendor| self.vendor() == Wanted::Only(vendor));
        set.unwrap_or(if is_waived { 0 } else { DEFAULT_MIN_FREE_MB })
    }

    pub fn vendor(&self) -> Wanted<Vendor> {
        self.needs.vendor.unwrap_or(Wanted::Only(Vendor::Nvidia))
    }

    pub fn arch(&self) -> Wanted<Arch> {
        self.needs.arch.unwrap_or(self.rules.arch)
    }

    pub fn max_util(&self) -> u64 {
        self.needs.max_util.unwrap_or(self.rules.max_util)
    }

    pub fn amount(&self) -> Amount {
        let (needs, per_gpu) = (self.needs, self.rules.per_gpu);
        Amount {
            cpus: needs.cpus.unwrap_or(per_gpu.cpus.saturating_mul(needs.gpus)),
            memory_mb: needs.memory_mb.unwrap_or(per_gpu.memory_mb.saturating_mul(needs.gpus.into())),
        }
    }

    pub fn strategy(&self) -> Strategy {
        self.needs
            .outgrown_mb
            .map_or(self.needs.strategy.unwrap_or(self.rules.strategy), |_| Strategy::Capacity)
    }

    /// Tier 0 holds the largest cards.
    pub fn tier(&self, gpu: &Gpu) -> u64 {
        let total = gpu.memory_total_mb.unwrap_or(0);
        self.rules.tiers_mb.iter().filter(|&&least| total < least).count() as u64
    }

    /// The needs with the thresholds filled in, so that a host judges a card as the chooser did.
    pub fn spelled_out(&self) -> Needs {
        Needs {
            min_free_mem_mb: Some(self.min_free_mb()),
            max_util: Some(self.max_util()),
            vendor: Some(self.vendor()),
            arch: Some(self.arch()),
            cpus: Some(self.amount().cpus),
            memory_mb: Some(self.amount().memory_mb),
            ..self.needs.clone()
        }
    }
}

/// Whose job it is, and how long it could stay.
#[derive(Clone, Copy, Debug)]
pub struct Asker<'a> {
    pub user: &'a str,
    pub now: i64,
    pub time_limit: Option<Duration>,
}

/// The pool's `[sharing]` settings.
#[derive(Clone, Debug, PartialEq)]
pub struct SharingRules {
    /// Stays unpromised on each card.
    pub reserve_mb: u64,
    pub jobs_per_gpu: u32,
    /// After a job that needs a card to itself has waited this long, a shared card is left to empty.
    pub drain_after: Duration,
}

impl Default for SharingRules {
    fn default() -> Self {
        SharingRules { reserve_mb: 1024, jobs_per_gpu: 4, drain_after: Duration::from_secs(900) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::gpu;

    #[test]
    fn only_the_default_minimum_is_waived_and_only_if_no_card_could_meet_it() {
        let small = [gpu(0, 8200), gpu(1, 4096)];
        let mixed = [gpu(0, 8192), gpu(1, 12_000)];
        assert_eq!(Rules::default().for_cards(&small).min_free_mem_mb, Some(0));
        assert_eq!(Rules::default().for_cards(&mixed).min_free_mem_mb, None);
        let beside_large =
            Rules::default().for_cards(&[gpu(0, 80_000), Gpu { vendor: Vendor::Amd, ..gpu(1, 8176) }]);
        let least = |vendor: &str| {
            Criteria::new(&Needs { vendor: vendor.parse().ok(), ..Needs::default() }, &beside_large)
                .min_free_mb()
        };
        assert_eq!(["nvidia", "amd"].map(least), [8192, 0]);
        let set = Rules { min_free_mem_mb: Some(8192), ..Rules::default() };
        assert_eq!(set.for_cards(&small).min_free_mem_mb, Some(8192));
    }
}
