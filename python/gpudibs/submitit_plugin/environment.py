"""What `submitit.JobEnvironment()` is inside a job, with its checkpoints."""

from __future__ import annotations

import json
import os
import signal
from pathlib import Path
from types import FrameType
from typing import ClassVar

from submitit.core import job_environment, utils

from .. import program


class GpudibsJobEnvironment(job_environment.JobEnvironment):
    _env: ClassVar[dict[str, str]] = {
        "job_id": "SUBMITIT_GPUDIBS_JOB_ID",
        "array_job_id": "SUBMITIT_GPUDIBS_ARRAY_ID",
        "array_task_id": "SUBMITIT_GPUDIBS_ARRAY_INDEX",
        "num_tasks": "SUBMITIT_GPUDIBS_TASKS",
        "global_rank": "SUBMITIT_GPUDIBS_GLOBAL_RANK",
        "local_rank": "SUBMITIT_GPUDIBS_LOCAL_RANK",
        "num_nodes": "NNODES",
        "node": "NODE_RANK",
    }

    @property
    def hostnames(self) -> list[str]:
        """The first is the address at which the nodes meet."""
        if self.num_nodes == 1:
            return [self.hostname]
        hosts = program.run(
            Path(os.environ["GPUDIBS_JOB_DIR"]).parents[1], ["show", os.environ["GPUDIBS_JOB_ID"]]
        ).json()["hosts"]
        return [os.environ["MASTER_ADDR"], *hosts[1:]]

    def _handle_signals(self, paths: utils.JobPaths, submission: utils.DelayedSubmission) -> None:
        handler = _SignalHandler(self, paths, submission)
        signal.signal(signal.SIGTERM, handler.on_term)
        signal.signal(self._usr_sig(), handler.checkpoint_and_try_requeue)

    def _requeue(self, countdown: int) -> None:
        program.run(None, ["requeue"]).json()


class _SignalHandler(job_environment.SignalHandler):
    _is_saving = False

    def has_timed_out(self) -> bool:
        """submitit would guess from the run time, and take any pre-emption of a short job for a time-out."""
        record = _own_file("stop.json")
        stop = json.loads(record.read_bytes())["stop"] if record.exists() else {}
        return "warned" in stop or "time_limit" in stop

    def checkpoint_and_try_requeue(self, signum: int, frame: FrameType | None = None) -> None:
        if not self._is_saving:
            self._is_saving = self.env.global_rank == 0
            super().checkpoint_and_try_requeue(signum, frame)

    def on_term(self, signum: int, frame: FrameType | None) -> None:
        """submitit ignores TERM, with which a cancel would take the whole grace period."""
        if self._is_saving:
            return
        # Slurm pre-empts with TERM alone.
        if "SLURM_JOB_ID" in os.environ and not _own_file("cancel").exists():
            return self.checkpoint_and_try_requeue(signum, frame)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _own_file(name: str) -> Path:
    return Path(os.environ["GPUDIBS_JOB_DIR"], name)
