//! The fuzzer's properties on its seeds and on simple changes to them, and what it has found.

#[path = "../../fuzz/src/properties.rs"]
mod properties;

use std::time::Duration;

use gpudibs_jobs::sweep_values;
use gpudibs_policy::Gpu;
use gpudibs_pool::{duration, hosts};
use gpudibs_remote::probe::{self, xml};

/// Bytes that mean something to one of the parsers.
const ODD: &[u8] = b"\n+-.09[{$\\\xff";

#[test]
fn the_properties_hold_for_each_seed_and_with_any_one_byte_dropped_or_added() {
    for (name, check) in properties::TARGETS {
        let seeds = std::fs::read_to_string(format!("{}/fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR")));
        for seed in seeds.unwrap().lines() {
            assert!(check(seed.as_bytes()), "{name} refuses {seed}");
            for at in 0..seed.len() {
                let (before, after) = seed.as_bytes().split_at(at);
                check(&[before, &after[1..]].concat());
                ODD.iter().for_each(|&byte| _ = check(&[before, &[byte], after].concat()));
            }
        }
    }
}

#[test]
fn a_sign_is_no_digit() {
    for text in ["+48:00:1", "1:+2:03", "+1-00:00:00"] {
        assert!(duration::parse(text).is_err(), "{text}");
    }
    for pattern in ["n[+4-11]", "n[4-+11]", "n[1,+4]"] {
        assert!(hosts::expand(pattern).is_err(), "{pattern}");
    }
}

#[test]
fn a_long_time_keeps_its_last_millisecond() {
    assert_eq!(duration::parse("520w1ms"), Ok(Duration::from_millis(520 * 604_800_000 + 1)));
}

#[test]
fn a_range_keeps_its_width_or_is_no_range() {
    assert_eq!(sweep_values::parse("-01..1", 9).unwrap(), ["-01", "000", "001"]);
    let wide = format!("{}1", "0".repeat(120));
    assert_eq!(sweep_values::parse(&format!("{wide}..2"), 9).unwrap(), [format!("{wide}..2")]);
    assert!(hosts::expand(&format!("[{wide}]")).unwrap_err().to_string().contains("longer than"));
}

fn card(fields: &str) -> Gpu {
    let report = format!(r#"{{"gpus": [{{"index": 0, "uuid": "a", {fields}}}]}}"#);
    probe::parse(report.as_bytes()).unwrap().gpus.remove(0)
}

#[test]
fn a_card_without_a_total_would_have_its_used_and_free_memory_once_empty() {
    let emptied = card(r#""memory_used_mb": 900, "memory_free_mb": 44500"#).emptied();
    assert_eq!((emptied.memory_free_mb, emptied.emptied().memory_free_mb), (Some(45_400), Some(45_400)));
}

#[test]
fn a_listed_process_counts_whatever_the_count_says() {
    assert_eq!(card(r#""process_count": 0, "processes": [{"pid": 42}]"#).compute_processes(), 1);
}

#[test]
fn a_figure_beyond_all_reason_is_unknown() {
    for figure in ["inf", "1e30", "4294967297"] {
        let process = format!(
            "<process_info><pid>{figure}</pid><used_memory>{figure} MiB</used_memory></process_info>"
        );
        let log = format!("<nvidia_smi_log><gpu><processes>{process}</processes></gpu></nvidia_smi_log>");
        let gpu = xml::parse(log.as_bytes()).unwrap().cards.remove(0).into_gpu();
        assert_eq!((gpu.processes[0].pid, gpu.processes[0].memory_used_mb), (0, None), "{figure}");
    }
}
