//! `doctor --jobs`, against a stand-in CUDA library that these tests compile.

use crate::gpus::nvml::FIXTURES;
use crate::harness::*;

/// Two cards, each with the process that the stand-in has noted for as long as that lives.
const PROBE: &str = r#"card() {
    processes=0
    [ ! -s "$LAB/on-$1" ] || [ ! -e "/proc/$(cat "$LAB/on-$1")" ] || processes=1
    printf '{"index": %s, "uuid": "GPU-00000000-0000-0000-0000-00000000000%s", "process_count": %s, ' $1 $1 $processes
    printf '"memory_total_mb": 24000, "memory_used_mb": 0, "memory_free_mb": 24000}'
}
echo "{\"gpus\": [$(card 0), $(card 1)]}""#;

fn with_cuda(mut lab: Lab, flags: &str) -> Lab {
    lab.shell(&format!("cc -shared -fPIC -Wall -Werror {flags} -o ../gpus/libcuda.so.1 {FIXTURES}/cuda.c"))
        .ok();
    let probe = lab.write("probe.sh", PROBE);
    lab.set(&format!("probe.command = 'sh {}'", probe.display()));
    lab
}

fn doctor(lab: &Lab) -> Ran {
    lab.command("doctor --jobs").env("LD_LIBRARY_PATH", lab.path("gpus")).run()
}

#[test]
fn each_free_card_runs_a_job_and_a_busy_one_is_left_alone() {
    let lab = with_cuda(Lab::with_one_gpu(), "");
    doctor(&lab).ok().prints("a probe takes").prints("GPU 0 ran a CUDA job; GPU 1 ran a CUDA job");
    assert_eq!(
        (lab.locks().len(), lab.json("ls --status cancelled")["jobs"].as_array().unwrap().len()),
        (0, 2)
    );

    let busy = lab.write("on-0", std::process::id().to_string());
    doctor(&lab).ok().prints("GPU 0 is not free, and was not tried").prints("GPU 1 ran a CUDA job");
    assert_eq!(std::fs::read_to_string(busy).unwrap(), std::process::id().to_string());
}

#[test]
fn a_cuda_that_counts_in_another_order_is_a_fault() {
    let lab = with_cuda(Lab::with_one_gpu(), "-DREVERSED");
    doctor(&lab).exits(1).prints("GPU 0: CUDA sees another card").prints("GPU 1: CUDA sees another card");
}

mod ssh {
    use super::*;

    #[test]
    fn the_jobs_run_over_ssh_too() {
        doctor(&with_cuda(Lab::with_one_gpu().over_ssh(""), "")).ok().prints("GPU 1 ran a CUDA job");
    }
}
