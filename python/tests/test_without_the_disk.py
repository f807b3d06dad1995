"""On hosts that see neither the pool, the workdir nor the home folder."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import submitit
from lab import ROOT, run

import gpudibs


def test_a_function_runs_with_the_code_that_was_sent():
    Path("helper.py").write_text("import os\ndef where(n): return n, os.getcwd()")
    script = """
        import gpudibs, helper
        with gpudibs.Executor(gpus=4) as executor:
            print(list(executor.map(helper.where, range(3))))
            print(repr(executor.submit(int, "x").exception()))
    """
    output = run(script)
    assert output.count(f"{ROOT}/far/") == 3 and "ValueError" in output


def test_a_missing_interpreter_is_named_at_the_submit():
    venv = ROOT / "home/venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    next(venv.glob("lib/*/site-packages")).joinpath("outer.pth").write_text(sysconfig.get_path("purelib"))
    command = [venv / "bin/python", "-c", "import gpudibs; gpudibs.Executor().submit(abs, 1)"]
    assert f"no host has {venv}/bin/python" in subprocess.run(command, capture_output=True, text=True).stderr


def test_what_needs_the_shared_disk_is_refused_at_the_submit():
    with pytest.raises(gpudibs.Error, match="no host has .*/inputs/"):
        gpudibs.Executor().submit(len, bytes(9 << 20))
    assert list(ROOT.glob("pool/users/*/inputs/*")) == []
    with pytest.raises(submitit.core.utils.FailedSubmissionError, match="no host has .*/logs"):
        submitit.AutoExecutor("logs", cluster="gpudibs").submit(abs, 1)
