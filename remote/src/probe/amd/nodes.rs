//! KFD's nodes, and what their properties say.

use std::collections::HashMap;

use super::sysfs::Sysfs;

pub(super) const FOLDER: &str = "sys/class/kfd/kfd/topology/nodes";

/// The instruction sets that only GPUs inside a processor have.
const INTEGRATED: [&str; 10] = [
    "gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx115", "gfx1013",
];
/// In a node's location on the bus, these bits number the partitions of a card.
const PARTITION_BITS: u64 = 7;

pub(super) struct KfdNode {
    pub number: u32,
    /// Empty if they cannot be read, as in a cgroup that denies the device.
    properties: HashMap<String, u64>,
    /// What the lists of processes call it.
    pub gpu_id: Option<u64>,
    pub memory_bytes: Option<u64>,
}

impl KfdNode {
    /// The GPUs' nodes, in the order in which ROCm counts them.
    pub fn all(sysfs: &Sysfs) -> Vec<KfdNode> {
        let read = |number| KfdNode {
            number,
            properties: properties(sysfs, &format!("{FOLDER}/{number}/properties")),
            gpu_id: sysfs.number(&format!("{FOLDER}/{number}/gpu_id")),
            memory_bytes: properties(sysfs, &format!("{FOLDER}/{number}/mem_banks/0/properties"))
                .remove("size_in_bytes"),
        };
        sysfs
            .numbered(FOLDER)
            .into_iter()
            .flatten()
            .map(read)
            .filter(|node| node.get("simd_count") != Some(0))
            .collect()
    }

    pub fn get(&self, property: &str) -> Option<u64> {
        self.properties.get(property).copied()
    }

    /// `0000:63:00.0`, which is the same for all partitions of a card. Old kernels tell no domain.
    pub fn pci_address(&self) -> Option<String> {
        let location = self.get("location_id")?;
        Some(format!(
            "{:04x}:{:02x}:{:02x}.0",
            self.get("domain").unwrap_or(0),
            location >> 8,
            location >> 3 & 0x1f
        ))
    }

    pub fn partition(&self) -> u64 {
        self.get("location_id").unwrap_or(0) & PARTITION_BITS
    }

    /// The name of its device in `/dev/dri` and in `/sys/class/drm`.
    pub fn render_node(&self) -> Option<String> {
        Some(format!("renderD{}", self.get("drm_render_minor")?))
    }

    /// `gfx90a` for the version 9.0.10.
    pub fn gfx_target(&self) -> Option<String> {
        let version = self.get("gfx_target_version").filter(|&version| version > 0)?;
        Some(format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100))
    }

    pub fn is_integrated(&self) -> bool {
        self.get("cpu_cores_count") > Some(0)
            || self
                .gfx_target()
                .is_some_and(|target| INTEGRATED.iter().any(|known| target.starts_with(known)))
    }
}

/// Each line of the file is a name and a number.
fn properties(sysfs: &Sysfs, file: &str) -> HashMap<String, u64> {
    let entry = |line: &str| {
        let (name, number) = line.split_once(' ')?;
        Some((name.into(), number.parse().ok()?))
    };
    sysfs.text(file).unwrap_or_default().lines().filter_map(entry).collect()
}
