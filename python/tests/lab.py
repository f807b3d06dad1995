"""The pool that the suites run in, which tests/python/main.rs sets up: two hosts with four simulated GPUs each."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(os.environ["LAB"])
PROGRAM = str(Path(sys.executable).with_name("gpudibs"))
IS_SLURM = "SLURM_CONF" in os.environ
not_on_slurm = pytest.mark.skipif(IS_SLURM, reason="Slurm's own ways differ")


def gpudibs_json(*arguments):
    return json.loads(subprocess.run([PROGRAM, "--json", *arguments], stdout=subprocess.PIPE).stdout)


def jobs_in(batch):
    return gpudibs_json("ls", "--batch", batch).get("jobs", [])


def eventually(condition):
    deadline = time.monotonic() + 180
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return outcome


def start(text, *arguments, name="app.py"):
    """Starts a script in the current folder, as the leader of a process group."""
    Path(name).write_text(textwrap.dedent(text))
    return subprocess.Popen(
        [sys.executable, name, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def run(text, *arguments, code=0, name="app.py"):
    process = start(text, *arguments, name=name)
    output = process.communicate()[0]
    assert process.returncode == code, output
    return output


def processes_with(*words):
    """The ids of this pool's processes that have these words in their command lines."""
    found = subprocess.run(["pgrep", "-f", ".*".join([str(ROOT), *words])], stdout=subprocess.PIPE)
    return [int(pid) for pid in found.stdout.split()]
