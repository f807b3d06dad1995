"""A job that has been submitted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from . import program, results
from .program import Pool

#: The most ids on one command line, which Linux limits.
_MOST_IDS = 5000


class Job:
    """A handle on a job, which lives in the pool and outlasts this process. `gpudibs.job()` finds it again."""

    def __init__(self, info: dict[str, Any]):
        self.id: str = info["job_id"]
        self.name: str = info["job_name"]
        #: A sweep's values, as text.
        self.params: dict[str, str] = info["params"]
        #: The job's own folder for its results, `GPUDIBS_OUTPUT`.
        self.output = Path(info["output_dir"])
        self.pool = Path(info["job_dir"]).parents[1]

    def __repr__(self) -> str:
        return f"gpudibs.job({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def info(self) -> dict[str, Any]:
        """The job object, as `gpudibs show --json` prints it now."""
        return program.run(self.pool, ["show", self.id]).json()

    @property
    def status(self) -> str:
        """`queued`, `starting`, `running`, or a final state such as `completed`. Each use asks anew."""
        return str(self.info()["status"])

    def wait(self, timeout: float | timedelta | None = None) -> str:
        """Returns the job's final state. After `timeout`, in seconds, it raises `TimeoutError` and leaves the job."""
        return str(self._final_info(timeout)["status"])

    def result(self, timeout: float | timedelta | None = None) -> Any:
        """For a job of an `Executor`: waits for it, and returns its function's value or raises its exception."""
        return results.load(self._final_info(timeout))

    def cancel(self) -> None:
        """Ends the job, and returns once it has ended."""
        cancel([self])

    def logs(self, stream: Literal["stdout", "stderr"] | None = None) -> str:
        """What its last attempt has printed so far: one stream, or both in their order."""
        if stream not in ("stdout", "stderr", None):
            raise ValueError(f"the streams are 'stdout' and 'stderr', and not {stream!r}")
        if stream is not None:
            path = Path(self.info()[f"{stream}_log"])
            return path.read_bytes().decode(errors="replace") if path.exists() else ""
        reply = program.run(self.pool, ["logs", "--merge", self.id], as_json=False)
        if reply.exit_code != 0:
            raise reply.error()
        return reply.stdout.decode(errors="replace")

    def _final_info(self, timeout: float | timedelta | None) -> dict[str, Any]:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        limit = [] if seconds is None or seconds == math.inf else [f"--timeout={max(0, math.ceil(seconds * 1000))}ms"]
        info: dict[str, Any] = program.run(self.pool, ["wait", *limit, self.id]).json()["jobs"][0]
        if not info["finished"]:
            raise TimeoutError(f"job {self.id} is still {info['status']}")
        return info


def job(job_id: str, *, pool: Pool = None) -> Job:
    """Finds a job by its id, a start of its hex part, its name, or `last`."""
    return Job(program.run(pool, ["show", "--", job_id]).json())


def cancel(jobs: Sequence[Job], *, only_queued: bool = False) -> None:
    """Ends jobs of one pool. The last go first, so that none starts on the card of an earlier one."""
    ids = [each.id for each in reversed(jobs)]
    for start in range(0, len(ids), _MOST_IDS):
        selection = [*(["--status=queued"] if only_queued else []), *ids[start : start + _MOST_IDS]]
        reply = program.run(jobs[0].pool, ["cancel", *selection])
        reply.json()
        if reply.exit_code != 0:
            raise reply.error()
