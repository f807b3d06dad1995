//! The built-in probe where it has only `nvidia-smi`.

use std::path::PathBuf;

use gpudibs_remote::probe::{Kind, xml};
use serde_json::{Value, json};

use crate::gpus::nvml::{lab_with_driver, with_driver};
use crate::harness::*;

fn probe(lab: &Lab, scene: &str) -> Ran {
    with_driver(lab, lab.program(HELPER), "").env("SMI_SCENE", scene).arg("probe").run()
}

fn of_each(report: &Value, field: &str) -> Value {
    report["gpus"].as_array().unwrap().iter().map(|gpu| gpu[field].clone()).collect()
}

#[test]
fn each_exit_code_is_taken_for_what_it_means() {
    let lab = lab_with_driver(&["-DOLD_DRIVER"]);
    for scene in ["", "inforom"] {
        let report = probe(&lab, scene).ok().json();
        assert_eq!(
            (of_each(&report, "index"), of_each(&report, "uuid")),
            (json!([0, 1, 2]), json!(["GPU-smi-0", "GPU-smi-1", "GPU-smi-2"]))
        );
    }
    probe(&lab, "mismatch").exits(1).says("differ in version");
    let report = probe(&lab, "lost").ok().json();
    assert_eq!(of_each(&report, "fault"), json!([null, "the GPU is lost", null]));
    assert_eq!(of_each(&report, "compute_capability"), json!(["6.0", null, "6.0"]));
    assert_eq!(report["gpus"][2]["cuda_version"], "11.4");
    assert_eq!(of_each(&report, "memory_free_mb"), json!([16274, null, 16274]));
}

#[test]
fn mig_slices_get_their_sizes_from_the_xml_and_their_uuids_from_the_listing() {
    let lab = lab_with_driver(&["-DOLD_DRIVER"]);
    let instance =
        |id| format!("<gpu_instance_id>{id}</gpu_instance_id><compute_instance_id>0</compute_instance_id>");
    let slice = |index, mb| {
        let memory = format!("<fb_memory_usage><total>{mb} MiB</total></fb_memory_usage>");
        format!("<mig_device><index>{index}</index>{}{memory}</mig_device>", instance(index + 5))
    };
    let xml = format!(
        "<nvidia_smi_log><gpu><product_name>A100</product_name><uuid>GPU-x</uuid><mig_mode><current_mig>Enabled</current_mig></mig_mode>\
         <mig_devices>{}</mig_devices><processes><process_info>{}<pid>1</pid></process_info></processes></gpu></nvidia_smi_log>",
        [slice(0, 9728), slice(1, 19968), slice(2, 1)].concat(),
        instance(6)
    );
    let listing = "GPU 0: A100 (UUID: GPU-x)\n  MIG 2g.20gb     Device  1: (UUID: MIG-b)\n  MIG 1g.10gb     Device  0: (UUID: MIG-a)\n";
    lab.write("mig.list", listing);
    let mut probe = with_driver(&lab, lab.program(HELPER), "");
    let report =
        probe.env("SMI_SCENE", "file").env("SMI_FILE", lab.write("mig", xml)).arg("probe").run().ok().json();
    assert_eq!(
        ["uuid", "name", "memory_total_mb", "process_count"].map(|field| of_each(&report, field)),
        [
            json!(["GPU-x", "MIG-a", "MIG-b"]),
            json!(["A100", "A100 MIG 1g.10gb", "A100 MIG 2g.20gb"]),
            json!([null, 9728, 19968]),
            json!([1, 0, 1])
        ]
    );
}

/// Real output is other people's work, so it is not kept here. `GPUDIBS_TEST_CAPTURES` names a folder
/// of XML files, with an `EXPECTED.json` that says what each holds.
#[test]
fn captures_of_real_drivers_read_as_expected() {
    let folder =
        PathBuf::from(std::env::var_os("GPUDIBS_TEST_CAPTURES").expect("run the tests with scripts/test"));
    let expected: Value =
        serde_json::from_slice(&std::fs::read(folder.join("EXPECTED.json")).unwrap()).unwrap();
    let files: Vec<PathBuf> = glob::glob(&format!("{}/*.xml", folder.display())).unwrap().flatten().collect();
    assert!(!files.is_empty());
    assert_eq!(files.len(), expected.as_object().unwrap().len());
    let lab = lab_with_driver(&["-DOLD_DRIVER"]);

    for file in files {
        let expected = &expected[file.file_name().unwrap().to_str().unwrap()];
        let readings = xml::parse(&std::fs::read(&file).unwrap()).unwrap();
        assert_eq!(json!(readings.driver_version), expected["driver_version"]);
        assert_eq!(readings.cards.len(), expected["gpus"].as_array().unwrap().len());
        let printed = with_driver(&lab, lab.program(HELPER), "")
            .env("SMI_SCENE", "file")
            .env("SMI_FILE", &file)
            .arg("probe")
            .run()
            .ok()
            .json();

        for (index, card) in readings.cards.iter().enumerate() {
            let (expected, printed) = (&expected["gpus"][index], &printed["gpus"][index]);
            for field in
                ["uuid", "name", "memory_total_mb", "memory_used_mb", "memory_free_mb", "memory_reserved_mb"]
            {
                assert_eq!(printed[field], expected[field], "{field} in {file:?}");
            }
            assert_eq!(
                printed["utilization_gpu"].as_f64(),
                expected["utilization_gpu"].as_f64().map(f64::round),
                "{file:?}"
            );
            assert_eq!(printed["mig"] == true, expected["mig_mode"] == "Enabled", "{file:?}");
            let all_but = |kind| {
                json!(
                    card.processes
                        .as_ref()
                        .map(|list| list.iter().filter(|process| process.kind != kind).count())
                )
            };
            assert_eq!(
                (&all_but(Kind::Graphics), &all_but(Kind::Compute)),
                (&expected["compute_process_count"], &expected["graphics_process_count"]),
                "{file:?}"
            );
            let seen: Vec<_> = card
                .processes
                .iter()
                .flatten()
                .map(|process| json!([process.pid, process.memory_mb]))
                .collect();
            let listed: Vec<_> = expected["processes"]
                .as_array()
                .into_iter()
                .flatten()
                .map(|process| json!([process["pid"], process["used_memory_mb"]]))
                .collect();
            assert_eq!(seen, listed, "{file:?}");
        }
    }
}

fn card_with(name: &str, processes: &str) -> gpudibs_policy::Gpu {
    let memory = "<fb_memory_usage><total>90000 MiB</total><used>30000 MiB</used><free>60000 MiB</free></fb_memory_usage>";
    let log = format!(
        "<nvidia_smi_log><gpu><product_name>{name}</product_name><uuid>GPU-x</uuid>{memory}<processes>{processes}</processes></gpu></nvidia_smi_log>"
    );
    xml::parse(log.as_bytes()).unwrap().cards.remove(0).into_gpu()
}

fn process(kind: &str, memory: &str) -> String {
    format!(
        "<process_info><pid>1</pid><type>{kind}</type><process_name>/usr/bin/new-terminal</process_name><used_memory>{memory}</used_memory></process_info>"
    )
}

#[test]
fn a_small_process_that_also_draws_does_not_make_a_card_busy() {
    for (kind, memory, busy) in
        [("C+G", "73 MiB", 0), ("C+G", "400 MiB", 1), ("C+G", "N/A", 1), ("C", "73 MiB", 1)]
    {
        assert_eq!(card_with("RTX", &process(kind, memory)).compute_processes(), busy, "{kind} {memory}");
    }
}

#[test]
fn memory_that_no_process_holds_is_free_only_on_a_card_that_is_a_numa_node() {
    let free = |name, processes: &str| card_with(name, processes).memory_free_mb;
    assert_eq!(free("NVIDIA GH200 480GB", ""), Some(90_000));
    assert_eq!([free("NVIDIA H200", ""), free("NVIDIA GB200", &process("C", "500 MiB"))], [Some(60_000); 2]);
}
