"""The program of a submitit job, once on each node: it starts the tasks, and copies their output to submitit's logs."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from submitit.core.utils import JobPaths

#: The parameter that holds a job's position in an array.
INDEX_KEY = "task"
#: How submitit's first task exits once it has saved a checkpoint.
_REQUEUED = 255


@dataclass
class Submission:
    """What the jobs of one submit have in common."""

    #: submitit's folder, which may have `%j` in it.
    folder: str
    #: The start of the paths at which the pickles lie until the jobs' ids are known.
    drafts: str
    array_id: str | None
    tasks_per_node: int
    merges_streams: bool

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def draft(self, index: int) -> Path:
        return Path(f"{self.drafts}_{index}.pkl")

    def job_id(self, gpudibs_id: str, index: int) -> str:
        """submitit takes an id with `_` in it for that of an array's job."""
        return gpudibs_id.rsplit("_", 1)[-1] if self.array_id is None else f"{self.array_id}_{index}"

    def place_pickle(self, index: int, path: Path) -> None:
        """The submitter and the job both do this, since either may come first, and the submitter may die."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self.draft(index).rename(path)


def _start_task(submission: Submission, index: int, local_rank: int) -> subprocess.Popen[bytes]:
    nodes, node = int(os.environ.get("NNODES", 1)), int(os.environ.get("NODE_RANK", 0))
    variables = {
        "SUBMITIT_EXECUTOR": "gpudibs",
        "SUBMITIT_FOLDER": submission.folder,
        "SUBMITIT_GPUDIBS_JOB_ID": submission.job_id(os.environ["GPUDIBS_JOB_ID"], index),
        "SUBMITIT_GPUDIBS_TASKS": str(nodes * submission.tasks_per_node),
        "SUBMITIT_GPUDIBS_GLOBAL_RANK": str(node * submission.tasks_per_node + local_rank),
        "SUBMITIT_GPUDIBS_LOCAL_RANK": str(local_rank),
    }
    if submission.array_id is not None:
        variables.update(SUBMITIT_GPUDIBS_ARRAY_ID=submission.array_id, SUBMITIT_GPUDIBS_ARRAY_INDEX=str(index))
    return subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.task"],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if submission.merges_streams else subprocess.PIPE,
    )


def _copy_output(
    tasks: list[subprocess.Popen[bytes]], logs: list[tuple[Path, Path]], is_stopping: Callable[[], bool]
) -> None:
    """Returns when the tasks have exited, even if a process that they have left keeps a pipe open."""
    with selectors.DefaultSelector() as pipes, contextlib.ExitStack() as files:
        for task, paths in zip(tasks, logs):
            for pipe, path, own in zip((task.stdout, task.stderr), paths, (sys.stdout, sys.stderr)):
                if pipe is not None:
                    pipes.register(pipe, selectors.EVENT_READ, (files.enter_context(path.open("ab")), own.buffer))
        while pipes.get_map():
            have_exited = all(task.poll() is not None for task in tasks)
            ready = pipes.select(0 if have_exited else 0.5)
            for key, _ in ready:
                data = os.read(key.fd, 1 << 20)
                for file in key.data:
                    file.write(data)
                    file.flush()
                if not data:
                    pipes.unregister(key.fileobj)
            if have_exited:
                return
            if tasks[0].poll() == _REQUEUED:
                _pass_on(tasks, signal.SIGTERM)
            elif any(task.poll() not in (None, 0, _REQUEUED) for task in tasks) and not is_stopping():
                # The others may wait for the one that has failed, and hold their cards for ever.
                _pass_on(tasks, signal.SIGKILL)


def _pass_on(tasks: list[subprocess.Popen[bytes]], number: int) -> None:
    for task in tasks:
        task.send_signal(number)


def main() -> int:
    submission, index = Submission(**json.loads(sys.argv[1])), int(os.environ.get("GPUDIBS_PARAM_TASK", 0))
    job_id, first_rank = (
        submission.job_id(os.environ["GPUDIBS_JOB_ID"], index),
        int(os.environ.get("NODE_RANK", 0)) * submission.tasks_per_node,
    )
    paths = [JobPaths(submission.folder, job_id, first_rank + rank) for rank in range(submission.tasks_per_node)]
    for of_task in paths:
        submission.place_pickle(index, of_task.submitted_pickle)
        # An earlier attempt may have left its error.
        of_task.result_pickle.unlink(missing_ok=True)
    tasks: list[subprocess.Popen[bytes]] = []
    is_stopping = False

    def on_term(number: int, frame: object) -> None:
        """TERM would otherwise end this process first, and with it the pipes of a task that saves."""
        nonlocal is_stopping
        is_stopping = True
        _pass_on(tasks, number) if tasks else sys.exit(128 + number)

    signal.signal(signal.SIGTERM, on_term)

    tasks += [_start_task(submission, index, rank) for rank in range(submission.tasks_per_node)]
    _copy_output(tasks, [(of_task.stdout, of_task.stderr) for of_task in paths], lambda: is_stopping)
    # A task that was killed here is not the one that has failed first.
    codes = sorted((task.wait() for task in tasks), key=lambda code: code == -signal.SIGKILL)
    return next((code if code > 0 else 128 - code for code in codes if code != 0), 0)


if __name__ == "__main__":
    sys.exit(main())
