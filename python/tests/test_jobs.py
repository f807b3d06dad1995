"""`gpudibs.submit`, `Job` and `gpus`."""

import re
import subprocess
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from lab import PROGRAM, ROOT, eventually, not_on_slurm

import gpudibs
from gpudibs import options


def test_every_option_of_submit_is_a_keyword():
    usage = subprocess.run([PROGRAM, "submit", "--help"], stdout=subprocess.PIPE, text=True).stdout
    flags = re.findall(r"^ {2,6}(?:-\w, )?--([\w-]+)", usage, re.MULTILINE) + re.findall(
        r"alias(?:es)?:\s+--([\w-]+)", usage
    )
    assert {flag.replace("-", "_") for flag in flags} - {"help", "json"} == set(options.ALL_NAMES)


def test_a_job_runs_with_its_options_and_is_found_again():
    text = 'echo "$GPUDIBS_GPU_COUNT $A $1"; echo bad >&2; cat >"$GPUDIBS_OUTPUT/in"'
    job = gpudibs.submit(
        ["sh", "-c", text, "sh", "-$x 'é'"], gpus=2, time=timedelta(hours=8), env={"A": "a=b c"}, stdin="fed", name="-n"
    )
    found = gpudibs.job(job.id)
    assert (found, found.wait(), found.status, found.name) == (job, "completed", "completed", "-n")
    assert (job.logs("stdout"), job.logs("stderr")) == ("2 a=b c -$x 'é'\n", "bad\n")
    assert sorted(job.logs().splitlines()) == ["2 a=b c -$x 'é'", "bad"]
    assert ((job.output / "in").read_text(), job.info()["time_limit_seconds"]) == ("fed", 8 * 3600)


def test_a_wait_can_time_out_and_a_cancel_skips_the_dependant():
    job = gpudibs.submit("sleep 600")
    dependant = gpudibs.submit(cmd="true", after_ok=job, at=datetime.now() + timedelta(seconds=5))
    eventually(lambda: job.status == "running")
    with pytest.raises(TimeoutError):
        job.wait(0.01)
    job.cancel()
    assert (job.status, dependant.wait()) == ("cancelled", "skipped")


def test_a_sweep_gives_a_list_and_its_values_arrive_as_they_are():
    values = ["a,b", "1..3", "[x", "y)", "\\"]
    jobs = gpudibs.submit(["echo", "{v}"], sweep={"v": values}, hold=True)
    assert [job.params["v"] for job in jobs] == values
    assert len(gpudibs.submit(["echo", "{n}"], sweep={"n": "1..3"}, dry_run=True)["jobs"]) == 3


@not_on_slurm
def test_the_value_of_a_variable_is_on_no_command_line():
    (ROOT / "gpus/hook").write_text(f"ps -eo args >{Path.cwd()}/seen")
    job = gpudibs.submit("env", env={"TOKEN": "hush" + "hush"})
    job.wait()
    (ROOT / "gpus/hook").unlink()
    assert "--env=TOKEN" in Path("seen").read_text() and "hushhush" not in Path("seen").read_text()
    assert re.findall(".*hushhush", job.logs()) == ["TOKEN=hushhush"]


def test_the_cards_are_listed():
    assert [(gpu.host, gpu.index) for gpu in gpudibs.gpus()] == [(host, n) for host in ("n1", "n2") for n in range(4)]


@pytest.mark.parametrize(
    ("call", "code", "text"),
    [
        (lambda: gpudibs.submit(["true"], time=90), "usage", "90"),
        (lambda: gpudibs.submit(["true"], gpus=64), "usage", ""),
        (lambda: gpudibs.submit([]), "usage", "required"),
        (lambda: gpudibs.submit(["true"], pool="/nowhere"), "no_pool", "hint: check that its disk"),
        (lambda: gpudibs.job("nothing"), "no_such_job", "there is no job"),
    ],
)
def test_a_refusal_has_its_code(call, code, text):
    with pytest.raises(gpudibs.Error, match=text) as raised:
        call()
    assert raised.value.code == code


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="no option 'gpu' here; did you mean 'gpus'"):
        gpudibs.submit(["true"], gpu=1)


def test_a_projects_defaults_a_script_and_a_key(tmp_path):
    (tmp_path / "gpudibs.toml").write_text("hold = true\n[profiles.short]\ntime = '5m'\n")
    (tmp_path / "job.sbatch").write_text("#SBATCH -G1 --array=1-2\necho $SLURM_ARRAY_TASK_ID $1\n")
    given = {"script": tmp_path / "job.sbatch", "workdir": tmp_path, "profile": "short", "hold": False, "key": "tasks"}
    jobs = gpudibs.submit(["x"], **given)
    assert [(job.wait(), job.logs("stdout")) for job in jobs] == [("completed", "1 x\n"), ("completed", "2 x\n")]
    assert (jobs[0].info()["time_limit_seconds"], gpudibs.submit(["x"], **given)) == (300, jobs)
