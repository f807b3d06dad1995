//! From KFD's nodes to cards. Each partition counts as a card of its own.

use gpudibs_policy::{Gpu, Vendor};
use gpudibs_pool::{account, digest};
use nix::unistd::{AccessFlags, access};

use super::nodes::KfdNode;
use super::processes::Processes;
use super::sysfs::Sysfs;
use crate::probe::reading::Reading;
use crate::probe::topology::pci_path;

/// The models by their PCI ids, where Mesa is installed.
const MODELS: &str = "usr/share/libdrm/amdgpu.ids";

impl Sysfs {
    /// Their indices count from 0, and `integrated` is set whether or not there is a real card.
    pub fn cards(&self) -> Vec<Gpu> {
        let nodes = KfdNode::all(self);
        if nodes.is_empty() {
            return Vec::new();
        }
        let (processes, mut usable) = (Processes::read(self), 0..);
        let machine =
            digest(format!("{:?} {}", self.text("etc/machine-id"), account::host_name()).as_bytes());
        let mut cards = Vec::new();
        for (index, node) in (0..).zip(&nodes) {
            let card = Card::of(self, node, &nodes);
            let mut gpu = card.read(processes.as_ref());
            (gpu.index, gpu.uuid) = (index, card.uuid(&machine));
            // ROCm does not count a card that the user cannot open.
            match card.can_be_opened() {
                true => gpu.rocr_index = usable.next(),
                false => {
                    gpu.fault =
                        Some("you may not open its device; ask to join the group render or video".into())
                }
            }
            cards.push(gpu);
        }
        let hives = Vec::from_iter(nodes.iter().map(|node| Card::of(self, node, &nodes).hive()));
        for at in (0..cards.len()).filter(|&at| hives[at].is_some()) {
            let peers = (0..cards.len()).filter(|&other| other != at && hives[other] == hives[at]);
            cards[at].nvlinks = peers.map(|other| cards[other].uuid.clone()).collect();
        }
        cards
    }
}

struct Card<'a> {
    sysfs: &'a Sysfs,
    node: &'a KfdNode,
    /// The nodes at its PCI address, its own among them. The first has the physical card's files.
    siblings: Vec<&'a KfdNode>,
}

impl<'a> Card<'a> {
    fn of(sysfs: &'a Sysfs, node: &'a KfdNode, all: &'a [KfdNode]) -> Card<'a> {
        let address = node.pci_address();
        Card { sysfs, node, siblings: all.iter().filter(|other| other.pci_address() == address).collect() }
    }

    fn is_partition(&self) -> bool {
        self.siblings.iter().any(|sibling| sibling.partition() > 0)
    }

    /// The hardware's own `unique_id` may be 0, absent, or the same for all partitions.
    fn uuid(&self, machine: &str) -> String {
        let address = self.node.pci_address().unwrap_or("unknown".into()).replace([':', '.'], "-");
        let earlier = self.siblings.iter().filter(|sibling| sibling.number < self.node.number);
        format!("AMD-{machine}-{address}-{}", earlier.count())
    }

    /// The cards of a hive are joined by Infinity Fabric. A partition is nearest to those of its own card.
    fn hive(&self) -> Option<u64> {
        self.node.get("hive_id").filter(|&hive| hive != 0 && !self.is_partition())
    }

    fn can_be_opened(&self) -> bool {
        let may_open =
            |device: &str| access(&self.sysfs.path(device), AccessFlags::R_OK | AccessFlags::W_OK).is_ok();
        may_open("dev/kfd")
            && self.node.render_node().is_some_and(|name| may_open(&format!("dev/dri/{name}")))
    }

    /// The path of one of the physical card's files.
    fn file(&self, name: &str) -> String {
        let owner = if self.is_partition() { self.siblings[0] } else { self.node };
        format!("sys/class/drm/{}/device/{name}", owner.render_node().unwrap_or_default())
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.sysfs.number(&self.file(name))
    }

    fn read(&self, processes: Option<&Processes>) -> Gpu {
        let processes = processes.zip(self.node.gpu_id).map(|(processes, id)| processes.on(id));
        let integrated = self.node.is_integrated();
        // The files count a whole card's own memory. An integrated GPU also uses the machine's, and an MI300A only that.
        let has_own_memory = self.number("mem_info_vram_total") > Some(0);
        let (total_bytes, used_mb) = if self.is_partition() || integrated || !has_own_memory {
            let of_processes =
                processes.as_ref().map(|all| all.iter().filter_map(|process| process.memory_mb).sum());
            (self.node.memory_bytes, of_processes)
        } else {
            (self.number("mem_info_vram_total"), self.number("mem_info_vram_used").map(|bytes| bytes >> 20))
        };
        // Reading a suspended card's load fails, or wakes it.
        let is_suspended =
            self.sysfs.text(&self.file("power/runtime_status")).as_deref() == Some("suspended");
        let (load, temperature_c) =
            if is_suspended { (Some(0), None) } else { (self.load(), self.temperature()) };
        let total_mb = total_bytes.map(|bytes| bytes >> 20);
        let gpu = Gpu {
            // The caller fills in the real one.
            uuid: self.node.number.to_string(),
            name: Some(self.name()),
            vendor: Vendor::Amd,
            gfx_target: self.node.gfx_target(),
            integrated,
            memory_total_mb: total_mb,
            memory_used_mb: used_mb,
            memory_free_mb: total_mb.zip(used_mb).map(|(total, used)| total.saturating_sub(used)),
            utilization_gpu: load,
            temperature_c,
            pci_path: self.node.pci_address().map(|address| pci_path(&address)),
            fault: processes.is_none().then(|| "its processes cannot be read".into()),
            ..Gpu::default()
        };
        Reading { gpu, processes, slices: Vec::new() }.into_gpu()
    }

    /// The driver tells only the whole card's, which says nothing of one partition.
    fn load(&self) -> Option<u64> {
        (!self.is_partition()).then(|| self.number("gpu_busy_percent"))?
    }

    /// At the chip's edge, or on cards without that sensor at its hottest spot.
    fn temperature(&self) -> Option<u64> {
        let sensors = self.sysfs.names(&self.file("hwmon"))?.pop()?;
        (1..=2)
            .find_map(|sensor| self.number(&format!("hwmon/{sensors}/temp{sensor}_input")))
            .map(|milli| milli / 1000)
    }

    /// KFD's own `name` is no model name.
    fn name(&self) -> String {
        let listed = || {
            let ids = format!("{:04X},\t{:02X},\t", self.node.get("device_id")?, self.number("revision")?);
            self.sysfs.text(MODELS)?.lines().find_map(|line| line.strip_prefix(&ids).map(String::from))
        };
        let model = listed().or_else(|| self.sysfs.text(&self.file("product_name")));
        let model =
            model.unwrap_or_else(|| format!("AMD {}", self.node.gfx_target().unwrap_or("GPU".into())));
        if self.is_partition() { format!("{model} partition") } else { model }
    }
}
