"""Code that was written for submitit on Slurm."""

import os
import pickle
import sys
import time
from pathlib import Path

import pytest
import submitit
from lab import IS_SLURM, eventually, gpudibs_json, jobs_in, not_on_slurm

import gpudibs


def executor_with(folder="logs", **parameters):
    executor = submitit.AutoExecutor(folder, cluster="gpudibs", gpudibs_max_num_timeout=1)
    executor.update_parameters(**parameters)
    return executor


def test_a_job_has_its_parameters_its_environment_and_its_logs():
    def report(word):
        print(word)
        print("to stderr", file=sys.stderr)
        return submitit.JobEnvironment().job_id, os.environ["GPUDIBS_GPU_COUNT"], os.environ["SET_UP"]

    executor = executor_with("logs/%j", name="report", timeout_min=60, gpus_per_node=2, cpus_per_task=1, mem_gb=0.5)
    executor.update_parameters(gpudibs_setup=["A=1", "export SET_UP=$A"])
    job = executor.submit(report, "hello")
    assert (job.result(), job.state, job.submission().args) == ((job.job_id, "2", "1"), "COMPLETED", ("hello",))
    assert job.paths.stdout == Path(f"logs/{job.job_id}/{job.job_id}_0_log.out").absolute()
    assert "hello" in job.stdout() and "to stderr" in job.stderr() and "hello" in gpudibs.job(job.job_id).logs()
    assert gpudibs_json("show", job.job_id)["time_limit_seconds"] == 3600
    assert {path.stat().st_mode & 0o777 for path in job.paths.folder.glob("*.pkl")} == {0o600}
    assert pickle.loads(pickle.dumps(job)).result() == job.result()


def test_parameters_for_slurm_are_honoured_or_named():
    with pytest.warns(UserWarning, match="left out.*slurm_partition"):
        executor = executor_with(slurm_gres="gpu:a100:2", slurm_time=30, slurm_partition="another cluster's")
    job = executor.submit(os.getenv, "GPUDIBS_GPU_COUNT")
    assert (job.result(), job.gpudibs_job.info()["time_limit_seconds"]) == ("2", 1800)
    with pytest.raises(ValueError, match="slurm_dependency"):
        executor_with(slurm_dependency="afterok:7")


def test_a_task_that_fails_ends_the_others():
    job = executor_with(tasks_per_node=2).submit(lambda: time.sleep(600 / (1 - submitit.JobEnvironment().global_rank)))
    assert "ZeroDivisionError" in str(job.exception()) and job.gpudibs_job.info()["exit_code"] == 1


def test_an_array_is_one_batch():
    executor = executor_with(name="array", gpudibs_array_parallelism=2)
    jobs = executor.map_array(lambda a, b: (a + b, submitit.JobEnvironment().array_task_id), [1, 2, 3], [10, 20, 30])
    assert sorted(job.result() for job in submitit.helpers.as_completed(jobs, poll_frequency=0.1)) == [
        (11, "0"),
        (22, "1"),
        (33, "2"),
    ]
    assert len(jobs_in("array")) == 3
    assert type(jobs[2])("logs", jobs[2].job_id).result() == (33, "2")
    with executor.batch():
        later = [executor.submit(abs, -number) for number in range(2)]
    assert [job.result() for job in later] == [0, 1]


def test_each_task_has_its_rank():
    def ranks():
        seen = submitit.JobEnvironment()
        return seen.global_rank, seen.local_rank, seen.num_tasks, len(seen.hostnames)

    nodes = 2
    job = executor_with(tasks_per_node=2, nodes=nodes, stderr_to_stdout=True).submit(ranks)
    assert job.results() == [(rank, rank % 2, 2 * nodes, nodes) for rank in range(2 * nodes)]


def test_a_failure_and_a_cancel_raise_submitits_errors():
    def sleep():
        Path("sleeps").touch()
        time.sleep(600)

    failing, sleeping = executor_with().submit(int, "x"), executor_with(gpudibs_grace="10m").submit(sleep)
    with pytest.raises(submitit.core.utils.FailedJobError, match="ValueError"):
        failing.result()
    eventually(Path("sleeps").exists)
    assert (sleeping.done(), sleeping.get_info()["State"]) == (False, "RUNNING")
    sleeping.cancel()
    assert sleeping.done() and "CANCELLED" in str(sleeping.exception())


class Counter:
    """Sleeps in its first attempts, and counts its checkpoints."""

    def __init__(self, sleeps):
        self.sleeps, self.saves = sleeps, 0

    def __call__(self):
        print("run", self.saves)
        if self.saves < self.sleeps:
            Path(f"sleeps {self.saves}").touch()
            time.sleep(600)
        return self.saves

    def checkpoint(self):
        self.saves += 1
        return submitit.helpers.DelayedSubmission(self)


@not_on_slurm
def test_at_its_time_limit_a_job_saves_and_is_requeued_until_it_has_timed_out_too_often():
    executor = executor_with(timeout_min=60, gpudibs_signal_delay_s=3590)
    once, for_ever = executor.submit(Counter(1)), executor.submit(Counter(9))
    assert once.result() == 1 and "run 0" in once.stdout() and "run 1" in once.stdout()
    assert "timed-out too many times" in str(for_ever.exception()) and for_ever.state == "TIMEOUT"


def test_a_preempted_job_saves_and_comes_back_at_no_cost_in_time_outs():
    job = executor_with(gpus_per_node=4, gpudibs_host="n1", gpudibs_preemptible=True).submit(Counter(2 - IS_SLURM))
    for attempt in range(2 - IS_SLURM):
        eventually(Path(f"sleeps {attempt}").exists)
        gpudibs.submit("true", host="n1", gpus=4, partition="urgent" if IS_SLURM else None).wait()
    assert job.result() == 2 - IS_SLURM


def test_a_parameter_that_has_no_meaning_here_is_refused_by_name():
    with pytest.raises(NameError, match="gpudibs_wckey"):
        executor_with(gpudibs_wckey="x")
    with pytest.raises(submitit.core.utils.FailedSubmissionError):
        executor_with(gpus_per_node=64).submit(abs, 1)
    assert list(Path("logs").iterdir()) == []


def test_installing_it_changes_no_other_cluster():
    assert submitit.AutoExecutor.which() != "gpudibs"
    assert submitit.AutoExecutor("logs", cluster="local")._deprecated_args["partition"] == "slurm_partition"
