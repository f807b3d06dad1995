//! The variables that show a job its cards, and hide all others.
//!
//! On AMD, `ROCR_VISIBLE_DEVICES` filters first. `HIP_VISIBLE_DEVICES`, or else `CUDA_VISIBLE_DEVICES`, then counts among
//! the cards that are left. Ray, vLLM and PyTorch each refuse masks that disagree.

use gpudibs_policy::{Gpu, ProbeReport, Vendor};
use gpudibs_pool::variables::{CUDA_MASK, HIP_MASK, ROCR_MASK, VENDOR};

use crate::probe::amd;

#[derive(Clone)]
pub struct Masks {
    /// As their vendor's own mask names them.
    pub cards: Vec<String>,
    vendor: Vendor,
    has_other_vendor: bool,
}

impl Masks {
    /// For these cards of the report. A job without any may come with an empty report.
    pub fn of(report: &ProbeReport, uuids: &[&str], is_under_mps: bool) -> Masks {
        let given = || report.gpus.iter().filter(|gpu| uuids.contains(&gpu.uuid.as_str()));
        let name = |gpu: &Gpu| match gpu.vendor {
            Vendor::Amd => gpu.rocr_index.unwrap_or(gpu.index).to_string(),
            Vendor::Nvidia if is_under_mps || report.needs_uuids() => gpu.uuid.clone(),
            Vendor::Nvidia => gpu.index.to_string(),
        };
        let vendor = given().next().map_or(Vendor::Nvidia, |gpu| gpu.vendor);
        let has_other_vendor =
            report.gpus.iter().any(|gpu| gpu.vendor != vendor) || (uuids.is_empty() && amd::has_driver());
        Masks { cards: given().map(name).collect(), vendor, has_other_vendor }
    }

    /// As gpudibs has set them for the calling process.
    pub fn inherited() -> Masks {
        let vendor = std::env::var(VENDOR).ok().and_then(|name| name.parse().ok()).unwrap_or_default();
        let (own, other) = match vendor {
            Vendor::Nvidia => (CUDA_MASK, ROCR_MASK),
            Vendor::Amd => (ROCR_MASK, CUDA_MASK),
        };
        Masks {
            cards: entries(own).unwrap_or_default(),
            vendor,
            has_other_vendor: entries(other) == Some(Vec::new()),
        }
    }

    /// As Slurm has set them, for cards of this vendor. `None` for a job without GPUs.
    pub fn from_slurm(vendor: Option<Vendor>) -> Masks {
        let cards = match vendor {
            Some(Vendor::Amd) => entries(ROCR_MASK).or_else(|| entries(CUDA_MASK)),
            Some(Vendor::Nvidia) => entries(CUDA_MASK),
            None => None,
        };
        let has_other_vendor = vendor.is_none() && amd::has_driver();
        Masks { cards: cards.unwrap_or_default(), vendor: vendor.unwrap_or_default(), has_other_vendor }
    }

    /// The masks for some of the same host's cards.
    pub fn with_cards(&self, cards: Vec<String>) -> Masks {
        Masks { cards, ..*self }
    }

    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let vendor = (!self.cards.is_empty()).then(|| (VENDOR, self.vendor.to_string()));
        self.masks().into_iter().chain(vendor).collect()
    }

    fn masks(&self) -> Vec<(&'static str, String)> {
        let (named, hidden) = (self.cards.join(","), String::new);
        let counted = Vec::from_iter((0..self.cards.len()).map(|at| at.to_string())).join(",");
        match (self.vendor, self.has_other_vendor) {
            (Vendor::Nvidia, false) => vec![(CUDA_MASK, named)],
            (Vendor::Nvidia, true) => vec![(CUDA_MASK, named), (HIP_MASK, hidden()), (ROCR_MASK, hidden())],
            (Vendor::Amd, false) => {
                vec![(CUDA_MASK, counted.clone()), (HIP_MASK, counted), (ROCR_MASK, named)]
            }
            // CUDA would take those numbers for NVIDIA's cards.
            (Vendor::Amd, true) => vec![(CUDA_MASK, hidden()), (HIP_MASK, counted), (ROCR_MASK, named)],
        }
    }
}

fn entries(mask: &str) -> Option<Vec<String>> {
    Some(std::env::var(mask).ok()?.split_terminator(',').map(String::from).collect())
}
