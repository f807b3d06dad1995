"""`gpudibs.Executor`."""

import concurrent.futures
import json
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from lab import ROOT, eventually, gpudibs_json, jobs_in, not_on_slurm, processes_with, run, start

import gpudibs


def test_map_is_one_batch_in_this_interpreter_and_keeps_the_order(monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    with gpudibs.Executor(name="squares", gpus=2) as executor:
        assert list(executor.map(lambda a, b: a * b, range(5), range(9))) == [0, 1, 4, 9, 16]
        assert list(executor.map(abs, range(-3, 0), chunksize=2)) == [3, 2, 1]
        assert list(executor.map(abs, [])) == []
        seen = executor.submit(lambda name: (sys.executable, os.getcwd(), os.environ[name]), name="COLOUR")
        assert seen.result() == (sys.executable, os.getcwd(), "teal")
        assert len(processes_with("events")) == 1
    assert [len(job["gpu_indices"]) for job in jobs_in("squares")] == [2] * 8
    assert processes_with("events") == []
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_as_completed_wait_and_cancel_work():
    with gpudibs.Executor() as executor:
        slow, quick = executor.submit(time.sleep, 600), executor.submit(pow, 2, 5)
        assert next(concurrent.futures.as_completed([slow, quick])).result() == 32
        eventually(slow.running)
        assert concurrent.futures.wait([slow, quick], timeout=0.01) == ({quick}, {slow})
        assert (slow.cancel(), quick.cancel(), slow.job.status) == (True, False, "cancelled")
        assert concurrent.futures.wait([slow, quick]).not_done == set()


def test_a_scripts_classes_and_its_neighbours_travel_even_into_a_snapshot():
    Path("lib").mkdir()
    Path("lib/helper.py").write_text("VERSION = 'submitted'")
    script = """
        import dataclasses, subprocess, sys, pathlib, gpudibs

        @dataclasses.dataclass
        class Score:
            version: str

        def score():
            import helper
            return Score(helper.VERSION)

        with gpudibs.Executor(snapshot=True, hold=True) as executor:
            future = executor.submit(score)
            pathlib.Path("lib/helper.py").write_text("VERSION = 'edited since'")
            subprocess.run([gpudibs.program.path(), "release", future.job.id], check=True)
            assert future.result() == Score("submitted"), future.result()
    """
    run(script, name="lib/app.py")


def test_an_exception_comes_back_as_itself_with_its_traceback():
    class Diverged(Exception):
        def __init__(self, step, loss):
            super().__init__(f"{loss} at step {step}")
            self.step = step

    def train():
        raise Diverged(7, "nan")

    with gpudibs.Executor() as executor:
        calls = [(train,), (open, "missing"), (threading.Lock,), (os._exit, 3), (sys.exit, 0)]
        custom, builtin, unpicklable, crash, quit = [executor.submit(*call).exception() for call in calls]
    assert (type(custom), str(custom), custom.step) == (Diverged, "nan at step 7", 7)
    assert isinstance(custom.__cause__, gpudibs.RemoteTraceback) and 'raise Diverged(7, "nan")' in str(custom.__cause__)
    assert (type(builtin), builtin.filename) == (FileNotFoundError, "missing")
    assert "cannot pickle" in str(unpicklable)
    assert isinstance(crash, gpudibs.JobFailed) and "exit code 3" in str(crash)
    assert isinstance(quit, gpudibs.JobFailed) and "without returning" in str(quit)


def test_each_bad_end_has_an_error_of_its_own():
    def fill_the_card():
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with gpudibs.Executor() as executor, gpudibs.Executor(time="2s") as hurried:
        oom, timeout = executor.submit(fill_the_card), hurried.submit(time.sleep, 600)
        cancelled = executor.submit(time.sleep, 600)
        skipped = gpudibs.Executor(after_ok=cancelled.job).submit(abs, 1)
        gpudibs_json("cancel", cancelled.job.id)
    kinds = [type(future.exception()) for future in (oom, timeout, cancelled, skipped)]
    assert kinds == [gpudibs.JobOutOfMemory, gpudibs.JobTimeout, gpudibs.JobCancelled, gpudibs.JobSkipped]
    assert "in fill_the_card" in str(oom.exception().__cause__)
    assert pickle.loads(pickle.dumps(oom.exception())).job_id == oom.job.id


def test_a_lost_job_does_not_hang_even_if_the_watcher_dies_too():
    with gpudibs.Executor() as executor:
        future = executor.submit(time.sleep, 600)
        eventually(future.running)
        holder = json.loads(Path(future.job.info()["job_dir"], "claim.json").read_text())["holder"]
        for pid in (*processes_with("events"), holder["supervisor"]["pid"], -holder["group"]["pid"]):
            os.kill(pid, signal.SIGKILL)
        assert isinstance(future.exception(), gpudibs.JobLost)


@not_on_slurm
def test_only_the_last_attempt_counts():
    def flaky(last):
        if os.environ["GPUDIBS_ATTEMPT"] == "1":
            raise ValueError("the first attempt")
        return last()

    with gpudibs.Executor(retries=1) as executor:
        assert executor.submit(flaky, lambda: 5).result() == 5
        assert isinstance(executor.submit(flaky, os.abort).exception(), gpudibs.JobFailed)


SLEEPERS = """
    import sys, time, gpudibs
    with gpudibs.Executor(name=sys.argv[1], gpus=4) as executor:
        futures = executor.map(time.sleep, [600] * int(sys.argv[2]))
        print("submitted", flush=True)
        if sys.argv[1] == "in_the_block":
            next(futures)
"""


@pytest.mark.parametrize(("moment", "count"), [("in_the_block", 3), ("at_its_end", 3), ("in_the_submit", 3000)])
def test_ctrl_c_cancels_the_jobs(moment, count):
    driver = start(SLEEPERS, moment, str(count))
    if moment == "in_the_submit":
        eventually(lambda: list(ROOT.glob("pool/jobs/*in_the_submit*")))
    else:
        assert driver.stdout.readline() == "submitted\n"
    os.killpg(driver.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in driver.communicate()[0]
    assert {job["status"] for job in jobs_in(moment)} == {"cancelled"}


def test_a_driver_that_dies_leaves_its_jobs_and_their_results():
    script = """
        import os, time, gpudibs
        def work():
            while not os.path.exists("gate"):
                time.sleep(0.02)
            return 42
        with gpudibs.Executor() as executor:
            print(executor.submit(work).job.id, flush=True)
    """
    driver = start(script)
    job = gpudibs.job(driver.stdout.readline().strip())
    driver.kill()
    driver.communicate()
    eventually(lambda: not processes_with("events"))
    Path("gate").touch()
    assert job.result() == 42


def test_large_pickles_go_by_a_private_file_that_is_deleted_afterwards():
    ballast, inputs = os.urandom(9 << 20), lambda: list(ROOT.glob("pool/users/*/inputs/*"))
    with gpudibs.Executor(hold=True, name="large") as executor:
        results = executor.map(lambda start: ballast[start:], [0, 5])
        assert [(file.stat().st_mode & 0o777, file.stat().st_size >> 20) for file in inputs()] == [(0o600, 9)]
        gpudibs_json("release", "--batch", "large")
        assert list(results) == [ballast, ballast[5:]]
    assert inputs() == []


def test_pickles_are_private_and_only_ones_own_are_loaded():
    with gpudibs.Executor() as executor:
        job = executor.submit(str.upper, "hush" + "hush").job
    open_files = [file for file in job.output.parent.rglob("*") if file.is_file() and file.stat().st_mode & 0o044]
    assert open_files and not [file for file in open_files if b"hushhush" in file.read_bytes().lower()]
    assert job.result() == "HUSHHUSH"
    os.chown(job.output / "result.pickle", 61001, -1)
    with pytest.raises(PermissionError, match="another user"):
        job.result()


def test_what_cannot_be_pickled_is_refused_at_the_submit():
    lock = threading.Lock()
    with gpudibs.Executor(name="refused") as executor:
        with pytest.raises(pickle.PicklingError, match="the function lambda cannot be pickled"):
            executor.submit(lambda: lock)
        with pytest.raises(pickle.PicklingError, match="an argument of print"):
            executor.map(print, [1, lock])
    assert jobs_in("refused") == []


def test_a_shutdown_can_cancel_what_has_not_started():
    executor = gpudibs.Executor(max_running=1)
    first, second = [executor.submit(time.sleep, 600) for _ in range(2)]
    eventually(first.running)
    executor.shutdown(wait=False, cancel_futures=True)
    eventually(second.cancelled)
    assert first.running() and first.cancel()


def test_a_job_can_pickle_its_scripts_classes_and_hand_them_to_processes_that_it_starts():
    script = """
        import dataclasses, multiprocessing, pickle, gpudibs

        @dataclasses.dataclass
        class Net:
            width: int

        def widen(net):
            return Net(net.width * 2)

        def main(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pickle.dumps(Net(1)), pool.map(widen, [Net(2)])

        with gpudibs.Executor() as executor:
            for saved, widened in executor.map(main, ["fork", "spawn", "forkserver"]):
                assert (pickle.loads(saved), widened) == (Net(1), [Net(4)])
    """
    run(script)


def test_a_driver_that_dies_of_an_exception_leaves_its_waiting_jobs():
    script = """
        import gpudibs
        results = gpudibs.Executor(name="left", max_running=1).map(__import__("time").sleep, [0, 600, 0])
        next(results)
        raise ValueError
    """
    run(script, code=1)
    assert jobs_in("left")[2]["status"] == "queued"
    gpudibs_json("cancel", "--batch", "left")


def test_common_mistakes_are_named():
    with pytest.raises(TypeError, match="max_running"):
        gpudibs.Executor(max_workers=2)
    with pytest.raises(TypeError, match="gpus takes a value"):
        gpudibs.submit("true", gpus=False)
    with pytest.raises(TypeError, match="runs a function"):
        gpudibs.submit(abs)
    with gpudibs.Executor() as executor:
        with pytest.raises(TypeError, match="runs a command"):
            executor.submit("python train.py")
        with pytest.raises(pickle.PicklingError, match="its value cannot be pickled"):
            executor.submit(lambda: threading.Lock()).result()
