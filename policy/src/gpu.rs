//! What a probe reports.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{Vendor, Version};

/// One probe of one host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ProbeReport {
    pub gpus: Vec<Gpu>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver_version: Option<String>,
    /// CUDA may count the cards differently from the probe, for a reason that no card shows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub indices_unreliable: bool,
    /// The host's load, from a probe that knows it better than the helper's `/proc`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<MachineLoad>,
}

/// How busy a host is, apart from its GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MachineLoad {
    pub cores: u32,
    /// The load average of the last minute.
    pub cpu_load: f64,
    pub memory_total_mb: u64,
    pub memory_used_mb: u64,
}

impl ProbeReport {
    /// Whether a job's cards must be named by UUID. Indices are the default, since some
    /// frameworks crash on anything else.
    pub fn needs_uuids(&self) -> bool {
        let shifts_indices =
            |gpu: &Gpu| gpu.vendor == Vendor::Nvidia && (gpu.mig || gpu.memory_total_mb.is_none());
        self.indices_unreliable || self.gpus.iter().any(shifts_indices)
    }
}

/// One card. A figure that is not known is `None`, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gpu {
    pub index: u32,
    /// For a MIG slice, which has its card's index: its number there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice: Option<u32>,
    pub uuid: String,
    #[serde(default)]
    pub name: Option<String>,
    #[serde(default)]
    pub vendor: Vendor,
    /// Of an NVIDIA card, such as "8.6".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub compute_capability: Option<Version>,
    /// The latest CUDA release that its driver supports, such as "12.4".
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub cuda_version: Option<Version>,
    /// Of an AMD card: the name of its instruction set, such as gfx90a.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gfx_target: Option<String>,
    /// Of an AMD card: its number in `ROCR_VISIBLE_DEVICES`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rocr_index: Option<u32>,
    /// It is part of the processor, and its host has a real card too. No job gets it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub integrated: bool,
    #[serde(default, deserialize_with = "figure")]
    pub memory_total_mb: Option<u64>,
    #[serde(default, deserialize_with = "figure")]
    pub memory_used_mb: Option<u64>,
    #[serde(default, deserialize_with = "figure")]
    pub memory_free_mb: Option<u64>,
    /// What the driver keeps for itself.
    #[serde(default, deserialize_with = "figure", skip_serializing_if = "Option::is_none")]
    pub memory_reserved_mb: Option<u64>,
    #[serde(default, deserialize_with = "figure")]
    pub utilization_gpu: Option<u64>,
    #[serde(default, deserialize_with = "figure", skip_serializing_if = "Option::is_none")]
    pub temperature_c: Option<u64>,
    /// Compute processes only.
    #[serde(default, deserialize_with = "figure")]
    pub process_count: Option<u64>,
    #[serde(default)]
    pub processes: Vec<GpuProcess>,
    /// What a desktop and an idle MPS server hold.
    #[serde(default, deserialize_with = "figure", skip_serializing_if = "Option::is_none")]
    pub graphics_memory_mb: Option<u64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mig: bool,
    /// Its compute mode allows one process.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exclusive_process: bool,
    /// The UUIDs of the cards that NVLink or Infinity Fabric joins it to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nvlinks: Vec<String>,
    /// The bridges that lead to it, and its own address last, with slashes between them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pci_path: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
}

impl Gpu {
    pub fn compute_processes(&self) -> u64 {
        self.process_count.unwrap_or(0).max(self.processes.len() as u64)
    }

    /// Memory in use beyond what graphics processes hold.
    pub fn compute_memory_mb(&self) -> Option<u64> {
        let graphics = self.graphics_memory_mb.unwrap_or(0);
        Some(self.memory_used_mb?.saturating_sub(graphics))
    }

    /// The most memory that could ever be free.
    pub fn ceiling_mb(&self) -> Option<u64> {
        let reserved = self.memory_reserved_mb.unwrap_or(0);
        Some(self.memory_total_mb?.saturating_sub(reserved))
    }

    /// The model as people say it: `A40` for `NVIDIA A40`.
    pub fn model(&self) -> &str {
        let name = self.name.as_deref().unwrap_or("GPU");
        ["NVIDIA ", "GeForce ", "AMD ", "Instinct "]
            .iter()
            .fold(name, |name, brand| name.strip_prefix(brand).unwrap_or(name))
    }

    /// `3`, or `3.1` for a slice.
    pub fn label(&self) -> String {
        self.slice.map_or(self.index.to_string(), |slice| format!("{}.{slice}", self.index))
    }

    /// How slow the way to another card is: NVLink, then the fewest bridges, then the nearest bus numbers.
    pub(crate) fn distance(&self, other: &Gpu) -> u64 {
        if self.uuid == other.uuid || self.nvlinks.contains(&other.uuid) || other.nvlinks.contains(&self.uuid)
        {
            return 0;
        }
        let [a, b] = [self, other]
            .map(|gpu| gpu.pci_path.as_deref().unwrap_or_default().split('/').collect::<Vec<_>>());
        let common = a.iter().zip(&b).take_while(|(a, b)| a == b).count();
        // Between two roots lies the link between two processors.
        let hops = if common == 0 { 99 } else { a.len() + b.len() - 2 * common };
        let bus = |path: &[&str]| u8::from_str_radix(path.last()?.rsplit(':').nth(1)?, 16).ok();
        1 + hops as u64 * 256 + bus(&a).zip(bus(&b)).map_or(0, |(a, b)| a.abs_diff(b).into())
    }

    /// The same card with nothing running on it.
    pub fn emptied(&self) -> Gpu {
        // A probe need not give a total.
        let seen_mb = || Some(self.memory_free_mb?.saturating_add(self.memory_used_mb.unwrap_or(0)));
        Gpu {
            memory_used_mb: Some(0),
            memory_free_mb: self.ceiling_mb().or_else(seen_mb),
            utilization_gpu: Some(0),
            temperature_c: None,
            process_count: Some(0),
            processes: Vec::new(),
            graphics_memory_mb: None,
            ..self.clone()
        }
    }
}

/// A compute process on a card.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GpuProcess {
    pub pid: u32,
    #[serde(default)]
    pub user: Option<String>,
    #[serde(default, deserialize_with = "figure")]
    pub memory_used_mb: Option<u64>,
}

/// Custom probes are scripts, and scripts print `12.0` as readily as `12`.
fn figure<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    match Option::<f64>::deserialize(input)? {
        Some(number) if number < 0.0 => Err(de::Error::custom(format!("{number} is negative"))),
        number => Ok(number.map(|number| number.round() as u64)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::gpu;

    #[test]
    fn missing_figures_are_unknown_and_fractions_are_rounded() {
        let text = r#"{"index": 0, "uuid": "GPU-a", "utilization_gpu": 10.6, "fan": 3}"#;
        let gpu: Gpu = serde_json::from_str(text).unwrap();
        assert_eq!((gpu.utilization_gpu, gpu.memory_used_mb), (Some(11), None));
        assert!(serde_json::from_str::<Gpu>(&text.replace("10.6", "-1")).is_err());
    }

    #[test]
    fn one_unreadable_or_mig_card_switches_the_host_to_uuids() {
        let with = |other| ProbeReport { gpus: vec![gpu(0, 24_000), other], ..ProbeReport::default() };
        assert!(!with(gpu(1, 24_000)).needs_uuids());
        assert!(with(Gpu { memory_total_mb: None, ..gpu(1, 0) }).needs_uuids());
        assert!(with(Gpu { mig: true, ..gpu(1, 24_000) }).needs_uuids());
    }
}
