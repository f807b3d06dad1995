"""Times a map over short calls, for the benchmark. Arguments: how to run them, and how many. Prints milliseconds."""

import functools
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import datetime

import gpudibs


def sweep(count: int) -> None:
    program = gpudibs.program.path()
    command = [program, "submit", "--name=n{n}", f"--sweep=n=1..{count}", "--", sys.executable, "-c", "pass"]
    subprocess.run(command, check=True, capture_output=True)
    subprocess.run([program, "wait", "last"], check=True, capture_output=True)


def executor(function: Callable[[int], int], count: int) -> None:
    with gpudibs.Executor() as pool:
        assert sum(pool.map(function, range(count))) == sum(range(count))


def with_submitit(cluster: str, count: int) -> None:
    import submitit

    # It warns on standard output that this Slurm has no accounting.
    logging.getLogger("submitit").disabled = True
    pool = submitit.AutoExecutor("logs", cluster=cluster)
    pool.update_parameters(timeout_min=30, **({"slurm_gres": "gpu:1"} if cluster == "slurm" else {}))
    assert sum(job.result() for job in pool.map_array(abs, range(count))) == sum(range(count))


def print_delays(count: int) -> None:
    """From the end of each job, as its supervisor has recorded it, until its caller has the result."""
    with gpudibs.Executor() as pool:
        for _ in range(count):
            future = pool.submit(time.sleep, 0.1)
            future.result()
            arrived = time.time()
            print((arrived - datetime.fromisoformat(future.job.info()["finished_at"]).timestamp()) * 1000)


WAYS: dict[str, Callable[[int], None]] = {
    "sweep": sweep,
    "importable": functools.partial(executor, abs),
    "lambda": functools.partial(executor, lambda item: item),
    "submitit-gpudibs": functools.partial(with_submitit, "gpudibs"),
    "submitit-local": functools.partial(with_submitit, "local"),
    "submitit-slurm": functools.partial(with_submitit, "slurm"),
}

if sys.argv[1] == "delays":
    print_delays(int(sys.argv[2]))
else:
    began = time.monotonic()
    WAYS[sys.argv[1]](int(sys.argv[2]))
    print((time.monotonic() - began) * 1000)
