"""Snakemake's own tests for executors, from its wheel, and workflows as people type them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import snakemake.common.tests
from lab import PROGRAM, eventually, jobs_in
from snakemake_executor_plugin_gpudibs import ExecutorSettings


class TestWorkflows(snakemake.common.tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "gpudibs"

    def get_executor_settings(self):
        return ExecutorSettings()


def start(batch, rules, *arguments):
    Path("Snakefile").write_text(rules)
    command = [sys.executable, "-m", "snakemake", "--executor", "gpudibs", "--jobs", "4", "--gpudibs-batch", batch]
    return subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True)


def test_resources_are_mapped_and_a_guessed_memory_is_no_limit():
    rules = """
rule report:
    input: "7.model"
    output: "report"
    shell: "cp {input} {output}"

rule train:
    output: "{seed}.model"
    threads: 2
    resources: gpu=2, mem_mb=100, runtime=90, gpudibs_host="n2"
    shell: "echo $GPUDIBS_GPU_COUNT >{output}"
"""
    workflow = start("mapped", rules)
    said = workflow.communicate()[1]
    assert workflow.returncode == 0, said
    train, report = jobs_in("mapped")
    assert (train["params"], train["host"], train["time_limit_seconds"]) == ({"seed": "7"}, "n2", 5400)
    assert (Path("report").read_text(), report["gpu_indices"]) == ("2\n", [])
    shown = [subprocess.check_output([PROGRAM, "show", job["job_id"]], text=True) for job in (train, report)]
    assert "limit 600" in shown[0] and ("pinned to 0,1" in shown[0] or "asks for 2" in shown[0])
    assert ", limit" not in shown[1]


def test_a_failure_and_a_refusal_say_why():
    failing = start("failing", 'rule a:\n    output: "a"\n    shell: "exit 3"')
    assert "ended as failed" in failing.communicate()[1] and failing.returncode == 1
    rules = 'rule a:\n    output: "a"\n    resources: gpu=1, gpu_model="Z9"\n    shell: "true"\n'
    refused = start("refused", rules + 'rule b:\n    output: "b"\n    shell: "touch b"', "a", "b", "--keep-going")
    assert "gpudibs cannot run a job of a" in refused.communicate()[1] and refused.returncode == 1
    assert Path("b").exists()


def test_ctrl_c_cancels_the_jobs():
    workflow = start(
        "stopped", 'rule a:\n    output: "a"\n    resources: gpudibs_grace="10m"\n    shell: "touch runs; sleep 600"'
    )
    eventually(Path("runs").exists)
    os.killpg(workflow.pid, signal.SIGINT)
    workflow.communicate(timeout=180)
    assert [job["status"] for job in jobs_in("stopped")] == ["cancelled"]
