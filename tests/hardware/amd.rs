//! The built-in probe on AMD: on made-up trees, on recorded ones, and with jobs on a host that has such a tree.

use std::collections::BTreeSet;
use std::fs::remove_file;

use gpudibs_policy::Gpu;
use nix::sched::{CloneFlags, unshare};
use serde_json::{Value, json};

use super::sysfs::*;
use crate::gpus::nvml::{FIXTURES, lab_with_driver, with_driver};
use crate::harness::*;

fn of_each<T: serde::Serialize>(cards: &[Gpu], field: impl Fn(&Gpu) -> T) -> Value {
    json!(Vec::from_iter(cards.iter().map(field)))
}

#[test]
fn cards_come_in_kfds_order_with_their_figures_and_processes() {
    let lab = Lab::with_one_gpu();
    add_node(&lab, 2, MI210, 0x6300);
    add_node(&lab, 10, MI210, 0x0300);
    set(&lab, 10, "mem_info_vram_used", 3 * GB);
    set(&lab, 10, "gpu_busy_percent", 97);
    set(&lab, 10, "product_name", "AMD Instinct MI210");
    add_process(&lab, 10, 2 * GB);
    add_process(&lab, 2, 4096);
    let [idle, busy] = &cards(&lab)[..] else { panic!() };
    assert_eq!((idle.model(), idle.process_count, idle.memory_free_mb), ("gfx90a", Some(0), Some(65536)));
    let expected = json!({"index": 1, "uuid": busy.uuid, "name": "AMD Instinct MI210", "vendor": "amd", "gfx_target": "gfx90a", "rocr_index": 1,
        "memory_total_mb": 65536, "memory_used_mb": 3072, "memory_free_mb": 62464, "utilization_gpu": 97, "temperature_c": 41, "pci_path": busy.pci_path,
        "process_count": 1, "processes": [{"pid": std::process::id(), "user": gpudibs_pool::account::my_name(), "memory_used_mb": 2048}]});
    assert_eq!(json!(busy), expected);
    assert!(busy.uuid.ends_with("-0000-03-00-0-0"), "{}", busy.uuid);
    lab.write("root/etc/machine-id", "another");
    assert_ne!(cards(&lab)[1].uuid, busy.uuid);
}

#[test]
fn what_cannot_be_read_is_unknown_and_a_closed_device_is_not_counted() {
    let lab = Lab::with_one_gpu();
    (1..=5).for_each(|number| add_node(&lab, number, MI210, number << 8));
    remove_file(lab.path("root/dev/dri/renderD129")).unwrap();
    remove_file(lab.path(&device_file(2, "mem_info_vram_used"))).unwrap();
    remove_file(lab.path(&format!("{KFD}/topology/nodes/3/gpu_id"))).unwrap();
    remove_file(lab.path(&device_file(4, "gpu_busy_percent"))).unwrap();
    set(&lab, 4, "power/runtime_status", "suspended");
    remove_file(lab.path(&device_file(5, "gpu_busy_percent"))).unwrap();
    let cards = cards(&lab);
    assert_eq!(of_each(&cards, |gpu| gpu.rocr_index), json!([null, 0, 1, 2, 3]));
    assert_eq!(of_each(&cards, |gpu| gpu.fault.is_some()), json!([true, false, true, false, false]));
    assert_eq!(of_each(&cards, |gpu| gpu.memory_used_mb), json!([0, null, 0, 0, 0]));
    assert_eq!(of_each(&cards, |gpu| gpu.utilization_gpu), json!([0, 0, 0, 0, null]));
}

#[test]
fn a_card_without_memory_files_has_kfds_size_less_its_processes() {
    let lab = Lab::with_one_gpu();
    add_node(&lab, 1, 90402, 0x100);
    ["total", "used"]
        .into_iter()
        .for_each(|it| remove_file(lab.path(&device_file(1, &format!("mem_info_vram_{it}")))).unwrap());
    add_process(&lab, 1, GB);
    assert_eq!(cards(&lab)[0].memory_free_mb, Some(15 * 1024));
}

#[test]
fn each_partition_is_a_card_with_its_own_memory() {
    let lab = Lab::with_one_gpu();
    (1..=2).for_each(|number| add_node(&lab, number, 90402, 0x0a00 + number - 1));
    set(&lab, 1, "mem_info_vram_used", 5 * GB);
    set(&lab, 1, "gpu_busy_percent", 100);
    add_process(&lab, 2, 5 * GB);
    let cards = cards(&lab);
    assert_eq!(
        of_each(&cards, |gpu| (gpu.memory_free_mb, gpu.utilization_gpu)),
        json!([[16384, null], [11264, null]])
    );
    assert_eq!((cards[0].model(), cards[0].uuid == cards[1].uuid), ("gfx942 partition", false));
}

/// Real machines' trees are other people's work, and are read from the folder `amd` in `GPUDIBS_TEST_CAPTURES`.
mod captures {
    use super::*;

    /// Unpacks a recording into `tree/`, and has shell text put its parts where the kernel has them.
    fn unpacked(name: &str, placing: &str) -> Lab {
        let lab = Lab::with_one_gpu();
        lab.shell(&format!(
            "cd ..; mkdir -p tree {KFD}/{{proc,topology}} root/dev/dri root/sys/class/drm/renderD128; tar -xf {}/{name}.tar.gz -C tree
            touch root/dev/kfd root/dev/dri/renderD{{128..200}}; KFD={KFD} DEVICE=root/sys/class/drm/renderD128/device; {placing}",
            folder()
        ))
        .ok();
        lab
    }

    fn folder() -> String {
        std::env::var("GPUDIBS_TEST_CAPTURES").expect("run the tests with scripts/test") + "/amd"
    }

    #[test]
    fn every_kfd_tree_has_distinct_cards_that_are_free_only_where_size_and_processes_are_known() {
        let trees = [
            ("kfd-mi210-x8", 8, "gfx90a"),
            ("kfd-mi300x-cpx", 63, "gfx942 partition"),
            ("kfd-mi308x-cpx", 32, "gfx942 partition"),
            ("kfd-vega10-old", 2, "GPU"),
        ];
        assert_eq!(glob::glob(&format!("{}/*.tar.gz", folder())).unwrap().count(), trees.len() + 2);
        for (name, count, model) in trees {
            let cards = cards(&unpacked(name, "mv $(find tree -name nodes) $KFD/topology"));
            assert_eq!(BTreeSet::from_iter(cards.iter().map(|gpu| &gpu.uuid)).len(), count, "{name}");
            for (gpu, index) in cards.iter().zip(0..) {
                assert_eq!(
                    (gpu.model(), gpu.rocr_index, gpu.integrated),
                    (model, Some(index), false),
                    "{name}"
                );
                let free_gb = gpu.memory_free_mb.filter(|_| gpu.fault.is_none()).map(|mb| mb.div_ceil(1024));
                let sizes = [("kfd-mi308x-cpx", 48), ("kfd-vega10-old", 16)];
                assert_eq!(
                    free_gb,
                    sizes.iter().find(|(tree, _)| *tree == name).map(|(_, gb)| *gb),
                    "{name}"
                );
            }
            if name == "kfd-mi210-x8" {
                let buses = of_each(&cards[..3], |gpu| {
                    gpu.pci_path.as_ref().unwrap().rsplit('/').next().map(String::from)
                });
                assert_eq!(buses, json!(["0000:63:00.0", "0000:43:00.0", "0000:03:00.0"]));
                assert_eq!(json!(cards[0].nvlinks), of_each(&cards[1..4], |gpu| gpu.uuid.clone()));
            }
        }
    }

    #[test]
    fn an_integrated_gpu_is_known_as_such() {
        let lab = unpacked(
            "sysfs-phoenix-apu",
            "mv tree/kfd/topology/nodes $KFD/topology; mv tree/card1/device $DEVICE",
        );
        let found = of_each(&cards(&lab), |gpu| {
            (gpu.integrated, gpu.gfx_target.clone(), gpu.memory_total_mb, gpu.temperature_c)
        });
        assert_eq!(found, json!([[true, "gfx1103", 29977, 25]]));
    }

    #[test]
    fn a_desktops_card_and_a_hip_process_on_it() {
        let lab = unpacked("sysfs-rx6900xt", "mv tree/card0/device $DEVICE");
        lab.write(
            &format!("{KFD}/topology/nodes/1/properties"),
            "simd_count 160\nlocation_id 3072\ndrm_render_minor 128\ndevice_id 29631",
        );
        lab.write(&format!("{KFD}/topology/nodes/1/gpu_id"), "23334");
        lab.write(
            "root/usr/share/libdrm/amdgpu.ids",
            "73BF,\tC1,\tAnother\n73BF,\tC0,\tAMD Radeon RX 6900 XT\n",
        );
        let listing = std::fs::read_to_string(folder() + "/kfd-proc-one-hip-process.txt").unwrap();
        for (file, value) in listing.split("file\t").filter_map(|entry| entry.split_once("\nvalue\t")) {
            lab.write(&format!("{KFD}/proc/1/{file}"), value);
        }
        let gpu = cards(&lab).remove(0);
        let figures =
            [gpu.memory_total_mb, gpu.memory_used_mb, gpu.utilization_gpu, gpu.processes[0].memory_used_mb];
        assert_eq!((gpu.model(), json!(figures)), ("Radeon RX 6900 XT", json!([16368, 637, 3, 390])));
    }
}

/// The test's thread gets a mount namespace of its own, in which the made-up tree is the kernel's. That needs root.
mod on_a_host {
    use super::*;

    const MASKS: &str =
        "--cmd 'echo ${ROCR_VISIBLE_DEVICES-unset}/${HIP_VISIBLE_DEVICES-unset}/$CUDA_VISIBLE_DEVICES'";

    struct Mounts<'a>(&'a Lab);

    fn mount(lab: &Lab) -> Mounts<'_> {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        // With a machine's id of its own, its cards are not those of another test.
        lab.write("root/machine-id", lab.root().display().to_string());
        lab.shell(
            "mount --make-rprivate /; cd ../root; mkdir -p sys/bus/pci; cp -a /dev/{null,zero,urandom,fd,stdin,stdout,stderr} dev
            mount --bind sys/class /sys/class; mount --bind sys/bus /sys/bus; mount --bind dev /dev
            [ ! -e /etc/machine-id ] || mount --bind machine-id /etc/machine-id",
        )
        .ok();
        Mounts(lab)
    }

    impl Drop for Mounts<'_> {
        fn drop(&mut self) {
            self.0.shell("umount --lazy /sys/class /sys/bus /dev").ok();
        }
    }

    fn with_cards(count: u32) -> Lab {
        let lab = Lab::new(&[("localhost", &[])]).without_probe_command();
        (1..=count).for_each(|number| add_node(&lab, number, MI210, number << 8));
        lab
    }

    #[test]
    fn a_job_gets_three_masks_that_agree_and_no_busy_or_integrated_card() {
        let lab = with_cards(4);
        add_node(&lab, 1, INTEGRATED, 0x100);
        add_process(&lab, 3, GB);
        let _mounts = mount(&lab);
        assert_eq!(lab.run(&format!("run --gpus 2 {MASKS}")).ok().stdout, "1,3/0,1/0,1\n");
        assert_eq!(lab.run(&format!("run --gpus 0 {MASKS}")).ok().stdout, "//\n");
        lab.run("submit --now --gpus 3 -- true")
            .exits(75)
            .says("GPU 0 integrated")
            .says("GPU 2 in use outside gpudibs, by root");
        lab.run("gpus --long").ok().prints("gfx90a").prints("integrated, beside a real card");
        let id = lab.submit("", "echo 'torch.OutOfMemoryError: HIP out of memory.' >&2; exit 1");
        assert_eq!(lab.wait(&id)["status"], "oom");

        lab.write("work/job", "#!/bin/sh\n#SBATCH -n2 --gpus-per-task=1\nsrun sh -c 'echo $ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES'");
        lab.run("run --script job").ok().prints("1/0\n").prints("3/0\n");
    }

    #[test]
    fn on_a_host_with_both_vendors_a_job_sees_one() {
        let lab = lab_with_driver(&[]);
        add_node(&lab, 1, MI210, 0x100);
        let _mounts = mount(&lab);
        let masks = |options: &str| {
            with_driver(&lab, lab.command(&format!("run {options} {MASKS}")), "").run().ok().stdout
        };
        assert_eq!(
            [masks("--gpu-ids 1"), masks("--vendor amd"), masks("--vendor any --gpus 2")],
            ["//1\n", "0/0/\n", "//1,2\n"]
        );

        lab.write("root/sys/bus/pci/devices/0000:1a:00.0/vendor", "0x10de\n");
        lab.write("root/sys/bus/pci/devices/0000:1a:00.0/class", "0x030200\n");
        let broken = |arguments| with_driver(&lab, lab.command(arguments), "mismatch").run();
        broken("run --vendor amd -- true").ok().says("GPU 1");
        broken("submit --now -- true").exits(75).says("differ in version");
        add_node(&lab, 1, INTEGRATED, 0x100);
        broken("submit --vendor any -- true").exits(1).says("differ in version");
    }

    #[test]
    fn a_personal_pool_keeps_to_the_submitters_masks() {
        let lab = with_cards(4);
        let _mounts = mount(&lab);
        let mut run = lab.command(&format!("run {MASKS}"));
        run.env_remove("GPUDIBS_POOL").env("ROCR_VISIBLE_DEVICES", "1,3").env("HIP_VISIBLE_DEVICES", "1");
        assert_eq!(run.run().ok().stdout, "3/0/0\n");
    }

    #[test]
    fn doctor_runs_a_hip_job_on_each_card() {
        let lab = with_cards(2);
        let _mounts = mount(&lab);
        let doctor = |flags: &str| {
            lab.shell(&format!(
                "cc -shared -fPIC -Wall -Werror {flags} -o ../gpus/libamdhip64.so {FIXTURES}/hip.c"
            ))
            .ok();
            lab.command("doctor --jobs").env("LD_LIBRARY_PATH", lab.path("gpus")).run()
        };
        lab.run("doctor --jobs").ok().prints("GPU 0 was not tried, since libamdhip64.so was not found");
        doctor("").ok().prints("GPU 0 ran a HIP job; GPU 1 ran a HIP job");
        doctor("-DSHIFTED").exits(1).prints("GPU 0: HIP sees another card, at 0000:02:00.0");
    }
}
