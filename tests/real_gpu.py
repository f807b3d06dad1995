"""Checks gpudibs against a real NVIDIA card. It needs an idle card, nvidia-smi, PyTorch, and gpudibs on PATH.

Run it as `python3 tests/real_gpu.py`. It uses card 0, through a pool of its own.
"""

import importlib.util
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import unittest
from datetime import datetime
from pathlib import Path

NO_GPU_NOW = 75

# Holds as many GB as its argument says, keeps the card under full load, and never ends.
HOLDER = """
import sys, torch
held = torch.empty(int(sys.argv[1]) << 30, dtype=torch.uint8, device="cuda")
square = torch.ones(4096, 4096, device="cuda")
(square @ square).sum().item()
print("ready", flush=True)
while True:
    (square @ square).sum().item()
"""

# Each asks for 4 TB.
OUT_OF_MEMORY = {
    "torch": "import torch; torch.empty(1 << 40, device='cuda')",
    "jax": "import jax; jax.numpy.ones(1 << 40).block_until_ready()",
    "cupy": "import cupy; cupy.empty(1 << 40, dtype='float32')",
}


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def nvidia_smi(*fields):
    line = output_of("nvidia-smi", "--id=0", "--format=csv,noheader,nounits", "--query-gpu=" + ",".join(fields))
    return line.strip().split(", ")


def wait_until(what, condition):
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"still waiting until {what}")
        time.sleep(0.1)


def seconds_between(earlier, later):
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


def report(figure):
    print(f"\n    {figure}", file=sys.stderr)


class RealGpu(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder, ignore_errors=True)
        pool = self.folder / "pool"
        pool.mkdir(mode=0o755)
        (pool / "hosts.txt").write_text("localhost\n")
        (pool / "pool.toml").write_text('[probe]\ninterval = "1s"\n')
        self.environment = {**os.environ, "GPUDIBS_POOL": str(pool), "XDG_CONFIG_HOME": str(self.folder)}
        self.addCleanup(self.gpudibs, "cancel", "--status=queued,starting,running")
        wait_until("card 0 is free", lambda: self.card()["free"])

    def gpudibs(self, *arguments):
        return subprocess.run(
            ["gpudibs", *arguments], env=self.environment, cwd=self.folder, capture_output=True, text=True
        )

    def json_of(self, verb, *arguments):
        ran = self.gpudibs(verb, "--json", *arguments)
        self.assertTrue(ran.stdout, ran.stderr)
        return json.loads(ran.stdout)

    def card(self):
        return self.json_of("gpus")["hosts"][0]["gpus"][0]

    def submit(self, *arguments):
        return self.json_of("submit", "--gpu-ids=0", *arguments)

    def end_of(self, job):
        return self.json_of("wait", "--timeout=2m", job["job_id"])["jobs"][0]

    def submit_holder(self, gigabytes, *options):
        job = self.submit(*options, "--", sys.executable, "-c", HOLDER, str(gigabytes))
        log = Path(job["stdout_log"])
        wait_until("the job holds its memory", lambda: log.exists() and "ready" in log.read_text())
        return job

    def start_outsider(self):
        outsider = subprocess.Popen(
            [sys.executable, "-c", HOLDER, "2"],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": nvidia_smi("uuid")[0]},
            stdout=subprocess.PIPE,
        )
        self.addCleanup(outsider.communicate)
        self.addCleanup(outsider.kill)
        self.assertEqual(outsider.stdout.readline(), b"ready\n")
        return outsider

    def environment_without_nvml(self):
        """Hides NVML from the probe, but not from nvidia-smi."""
        (self.folder / "libnvidia-ml.so.1").write_text("not a library")
        libraries = shlex.quote(os.environ.get("LD_LIBRARY_PATH", ""))
        wrapper = self.folder / "nvidia-smi"
        wrapper.write_text(
            f'#!/bin/sh\ntouch "$0.ran"\nLD_LIBRARY_PATH={libraries} exec {shutil.which("nvidia-smi")} "$@"\n'
        )
        wrapper.chmod(0o755)
        return {**os.environ, "LD_LIBRARY_PATH": str(self.folder), "PATH": f"{self.folder}:{os.environ['PATH']}"}

    def assert_probe_agrees(self, environment, pids):
        probe = json.loads(output_of("gpudibs-remote", "probe", env=environment))
        card = probe["gpus"][0]
        self.assertEqual(
            [card["uuid"], card["name"], probe["driver_version"]], nvidia_smi("uuid", "name", "driver_version")
        )
        self.assertEqual([card["compute_capability"]], nvidia_smi("compute_cap"))
        self.assertIn(card["cuda_version"], output_of("nvidia-smi"))
        for kind in ["total", "used", "free", "reserved"]:
            self.assertAlmostEqual(card[f"memory_{kind}_mb"], int(nvidia_smi(f"memory.{kind}")[0]), delta=1, msg=kind)
        self.assertAlmostEqual(card["temperature_c"], int(nvidia_smi("temperature.gpu")[0]), delta=5)
        self.assertAlmostEqual(card["utilization_gpu"], int(nvidia_smi("utilization.gpu")[0]), delta=10)
        self.assertEqual([process["pid"] for process in card.get("processes", [])], pids)
        self.assertIsNone(card.get("fault"))

    def test_both_probes_agree_with_nvidia_smi(self):
        environments = [os.environ, self.environment_without_nvml()]
        for environment in environments:
            self.assert_probe_agrees(environment, [])
        outsider = self.start_outsider()
        wait_until("the load shows", lambda: int(nvidia_smi("utilization.gpu")[0]) > 90)
        for environment in environments:
            self.assert_probe_agrees(environment, [outsider.pid])
        self.assertTrue((self.folder / "nvidia-smi.ran").exists())

    def test_a_job_sees_only_the_locked_card(self):
        code = "import torch; print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid)"
        job = self.end_of(self.submit("--", sys.executable, "-c", code))
        self.assertEqual(job["status"], "completed")
        self.assertEqual(job["gpu_uuids"], nvidia_smi("uuid"))
        self.assertEqual(Path(job["stdout_log"]).read_text(), f"1 {job['gpu_uuids'][0].removeprefix('GPU-')}\n")

    def test_a_card_in_outside_use_is_refused_until_that_ends(self):
        outsider = self.start_outsider()
        self.assertEqual(self.card()["state"], "outside")
        self.assertEqual(self.gpudibs("submit", "--gpu-ids=0", "--now", "--", "true").returncode, NO_GPU_NOW)
        job = self.submit("--", "true")
        self.assertEqual(job["status"], "queued")
        outsider.kill()
        self.assertEqual(self.end_of(job)["status"], "completed")

    def test_a_full_card_is_free_as_soon_as_cancel_returns(self):
        gigabytes = int(nvidia_smi("memory.free")[0]) // 1024 - 2
        job = self.submit_holder(gigabytes)
        wait_until("the job is metered", lambda: self.json_of("show", job["job_id"])["peak_gpu_utilization"])
        cancelled = self.json_of("cancel", job["job_id"])["jobs"][0]
        next_job = self.gpudibs("run", "--gpu-ids=0", "--now", "--", "true")
        self.assertEqual(next_job.returncode, 0, next_job.stderr)
        self.assertEqual(cancelled["status"], "cancelled")
        self.assertGreater(cancelled["peak_gpu_memory_mb"], gigabytes * 1024)

    def test_a_waiting_job_finds_the_card_empty(self):
        gaps = []
        for _ in range(3):
            holder = self.submit_holder(int(nvidia_smi("memory.free")[0]) // 1024 - 2)
            waiting = self.submit("--", "nvidia-smi", "--id=0", "--format=csv,noheader", "--query-compute-apps=pid")
            self.assertEqual(waiting["status"], "queued")
            holder = self.json_of("cancel", holder["job_id"])["jobs"][0]
            waiting = self.end_of(waiting)
            self.assertEqual((waiting["status"], Path(waiting["stdout_log"]).read_text()), ("completed", ""))
            gaps.append(seconds_between(holder["finished_at"], waiting["started_at"]))
        report("from a job's end to the next one's start: " + ", ".join(f"{gap * 1000:.0f} ms" for gap in gaps))

    def test_running_out_of_memory_is_oom(self):
        for framework, code in OUT_OF_MEMORY.items():
            with self.subTest(framework):
                if importlib.util.find_spec(framework) is None:
                    self.skipTest(f"needs {framework}")
                job = self.end_of(self.submit("--", sys.executable, "-c", code))
                self.assertEqual(job["status"], "oom", Path(job["stderr_log"]).read_text())

    def test_sharing_jobs_run_together_and_are_told_apart(self):
        within, above = self.submit_holder(1, "--share=3"), self.submit_holder(4, "--share=3")
        self.assertEqual(len(self.card()["sharers"]), 2)
        self.assertEqual(self.gpudibs("submit", "--gpu-ids=0", "--now", "--", "true").returncode, NO_GPU_NOW)
        wait_until("the larger is flagged", lambda: "above_share" in self.json_of("show", above["job_id"])["flags"])
        self.assertEqual(self.json_of("show", within["job_id"])["flags"], [])

    def test_doctor_proves_the_card(self):
        doctor = self.gpudibs("doctor", "--jobs")
        self.assertEqual(doctor.returncode, 0, doctor.stdout)
        self.assertIn("GPU 0 ran a CUDA job", doctor.stdout)


def report_probe_times():
    commands = [["gpudibs-remote", "probe"], ["nvidia-smi"], ["nvidia-smi", "-q", "-x"]]
    times = [[] for _ in commands]
    for _ in range(20):
        for command, taken in zip(commands, times):
            began = time.monotonic()
            output_of(*command)
            taken.append(time.monotonic() - began)
    for command, taken in zip(commands, times):
        report(f"{shlex.join(command)}: a median of {statistics.median(taken) * 1000:.0f} ms")


if __name__ == "__main__":
    report("card, driver and persistence mode: " + ", ".join(nvidia_smi("name", "driver_version", "persistence_mode")))
    report_probe_times()
    unittest.main(verbosity=2)
