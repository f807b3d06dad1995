"""The examples of docs/python.md, and a real notebook kernel."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from lab import ROOT, gpudibs_json, run

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "work/python.md").read_text(), re.DOTALL)
#: The reader's own code.
TRAIN = "def train(lr=0.1):\n    return (lr - 0.01) ** 2\n"


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs_and_its_jobs_complete(example, monkeypatch):
    Path("train.py").write_text(TRAIN)
    # A real agent needs W&B's servers.
    Path("wandb").write_text("#!/bin/sh\n[ $# = 4 ]")
    Path("wandb").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{Path(sys.executable).parent}:/usr/bin:/bin")
    before = len(gpudibs_json("ls", "--all")["jobs"])
    run(f"import gpudibs\nfrom train import train\n{example}")
    gpudibs_json("wait", "--status", "queued,starting,running")
    assert {job["status"] for job in gpudibs_json("ls", "--all")["jobs"][before:]} == {"completed"}


def test_wandbs_agent_takes_the_options_of_the_example():
    usage = subprocess.check_output([sys.executable, "-m", "wandb", "agent", "--help"], text=True)
    assert "--count" in usage and any('"--count"' in example for example in EXAMPLES)


def test_a_function_from_a_notebook_runs():
    manager, kernel = start_new_kernel()
    try:
        cells = [
            "import gpudibs, math\nscale = 3",
            "def f(x):\n    return scale * math.sqrt(x)",
            "with gpudibs.Executor() as executor:\n    assert list(executor.map(f, [4, 9])) == [6, 9]",
        ]
        assert [kernel.execute_interactive(cell)["content"]["status"] for cell in cells] == ["ok"] * 3
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()
