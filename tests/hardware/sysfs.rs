//! A made-up sysfs with AMD cards, in the lab's folder `root/`.

use gpudibs_policy::Gpu;
use gpudibs_remote::probe::amd::Sysfs;

use crate::harness::*;

pub const KFD: &str = "root/sys/class/kfd/kfd";
pub const GB: u64 = 1 << 30;
/// As KFD writes their instruction sets.
pub const MI210: u32 = 90010;
pub const INTEGRATED: u32 = 100306;

/// Adds an idle card of 64 GB. KFD's node, its `gpu_id` less 1000 and its render node less 128 all have that number.
pub fn add_node(lab: &Lab, number: u32, gfx: u32, location: u32) {
    lab.write(&format!("{KFD}/topology/nodes/0/properties"), "cpu_cores_count 8\nsimd_count 0\n");
    lab.make_folder(&format!("{KFD}/proc"), 0o755);
    let (node, minor) = (format!("{KFD}/topology/nodes/{number}"), 128 + number);
    lab.write(
        &format!("{node}/properties"),
        format!("simd_count 416\ngfx_target_version {gfx}\nlocation_id {location}\ndomain 0\ndrm_render_minor {minor}\nunique_id 0\n"),
    );
    lab.write(&format!("{node}/gpu_id"), format!("{}\n", 1000 + number));
    lab.write(&format!("{node}/mem_banks/0/properties"), format!("size_in_bytes {}\n", 16 * GB));
    for device in ["kfd".into(), format!("dri/renderD{minor}")] {
        lab.write(&format!("root/dev/{device}"), "");
    }
    for (file, value) in [
        ("mem_info_vram_total", 64 * GB),
        ("mem_info_vram_used", 0),
        ("gpu_busy_percent", 0),
        ("hwmon/hwmon3/temp2_input", 41_000),
    ] {
        set(lab, number, file, value);
    }
}

pub fn device_file(number: u32, file: &str) -> String {
    format!("root/sys/class/drm/renderD{}/device/{file}", 128 + number)
}

pub fn set(lab: &Lab, number: u32, file: &str, value: impl std::fmt::Display) {
    lab.write(&device_file(number, file), format!("{value}\n"));
}

/// Lists this process as having that much memory on the node.
pub fn add_process(lab: &Lab, number: u32, bytes: u64) {
    lab.write(&format!("{KFD}/proc/{}/vram_{}", std::process::id(), 1000 + number), format!("{bytes}\n"));
}

pub fn cards(lab: &Lab) -> Vec<Gpu> {
    Sysfs { root: lab.path("root") }.cards()
}
