"""The submitting side: submitit's executor, job and watcher."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import secrets
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from submitit.auto.auto import AutoExecutor
from submitit.core import core, utils
from submitit.core.job_environment import JobEnvironment

from .. import calls, options
from ..errors import Error
from ..events import Event, Watcher, is_last
from ..jobs import Job
from ..jobs import job as find_job
from ..submitting import Member, submit_batch
from ..worker import open_own
from . import launcher, slurm_parameters

#: Slurm's words, by which submitit and its users' code tell whether a job is done.
_STATES = {
    "queued": "PENDING",
    "starting": "RUNNING",
    "running": "RUNNING",
    "completed": "COMPLETED",
    "oom": "OUT_OF_MEMORY",
    "timeout": "TIMEOUT",
    "lost": "NODE_FAIL",
    "cancelled": "CANCELLED",
    "skipped": "CANCELLED",
}
#: submitit's own parameters, which `_job_options` maps.
_MAPPED = (
    *("timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node", "tasks_per_node", "stderr_to_stdout"),
    *("array_parallelism", "signal_delay_s", "gpus_per_task"),
)
#: submitit's checkpoints, which go by `timeout_min`, take the place of these options.
_PARAMETERS = (*_MAPPED, *(name for name in options.NAMES if name not in ("signal", "resumes", "time")))


class GpudibsWatcher(core.InfoWatcher):
    """Has each job's last event, by the id that submitit knows it by."""

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._watchers: dict[Path, Watcher] = {}
        self._jobs: dict[str, Job] = {}
        self._events: dict[str, Event] = {}

    def follow(self, job_id: str, job: Job) -> None:
        with self._changed:
            if job_id in self._jobs:
                return
            self._jobs[job_id] = job
            watcher = self._watchers.setdefault(job.pool, Watcher(self._on_event))
        watcher.add([job])

    def await_end(self, job_id: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_done(job_id, "cache"))

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return self.get_info(job_id, mode).get("State", "UNKNOWN")

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        job = self._jobs[job_id]
        event = self._events.get(job.id)
        if mode != "cache" and (event is None or (mode == "force" and not is_last(event))):
            event = job.info()
        if event is None:
            return {}
        if isinstance(event, Error):
            return {"JobID": job_id, "State": "FAILED", "NodeList": "", "Reason": str(event)}
        state, hosts = _STATES.get(event["status"], "FAILED"), ",".join(event["hosts"] or ())
        return {"JobID": job_id, "State": state, "NodeList": hosts, "Reason": event["reason"] or ""}

    def update(self) -> None:
        """Events come by themselves."""

    def _on_event(self, job_id: str, event: Event) -> None:
        with self._changed:
            self._events[job_id] = event
            self._changed.notify_all()


class GpudibsJob(core.Job[core.R]):
    watcher = GpudibsWatcher()
    # A job that has ended has no result still on its way.
    _results_timeout_s = 0

    #: The job as gpudibs knows it.
    gpudibs_job: Job

    def __init__(self, folder: Path | str, job_id: str, tasks: Sequence[int] = (0,), job: Job | None = None):
        super().__init__(folder, job_id, tasks)
        if job is None and self._id_file.exists():
            pool, _, full_id = self._id_file.read_text().rpartition("\n")
            job = find_job(full_id, pool=pool)
        if job is not None:
            for each in (self, *self._sub_jobs):
                vars(each)["gpudibs_job"] = job
            self._register_in_watcher()

    @property
    def _id_file(self) -> Path:
        """It has the job's pool and id, so that `GpudibsJob(folder, job_id)` works in any process."""
        return self.paths.folder / f"{self.job_id}_gpudibs.txt"

    def _register_in_watcher(self) -> None:
        if hasattr(self, "gpudibs_job"):
            self.watcher.follow(self.job_id, self.gpudibs_job)

    def done(self, force_check: bool = False) -> bool:
        """Goes by the job's state alone, since an attempt that has left a result may be retried."""
        return self.watcher.is_done(self.job_id, "force" if force_check else "cache")

    def wait(self) -> None:
        self.watcher.await_end(self.job_id)

    def cancel(self, check: bool = True) -> None:
        with contextlib.suppress(*(() if check else (Error,))):
            self.gpudibs_job.cancel()
            self.wait()

    def _get_outcome_and_result(self) -> tuple[str, Any]:
        result, info = self.paths.result_pickle, self.get_info("cache")
        # On NFS, listing the folder has this machine look again.
        if not result.exists() and result.name not in os.listdir(self.paths.folder):
            log = "".join((self.stderr() or "").splitlines(keepends=True)[-40:])
            raise utils.UncompletedJobError(
                f"Job {self.job_id} (task: {self.task_id}) has not produced any output "
                f"(state: {info['State']}): {info['Reason']}\n{log}"
            )
        with open_own(result) as file:
            outcome: tuple[str, Any] = pickle.load(file)
        return outcome


class _ParameterNames(set[str]):
    """Has each parameter, and lists none.

    `AutoExecutor` gives a parameter without a prefix to the last executor that lists it. If this one did, installing it
    would take `partition` and others away from code that runs on Slurm.
    """

    def __contains__(self, name: object) -> bool:
        return name in _PARAMETERS


class GpudibsExecutor(core.Executor):
    job_class = GpudibsJob

    def __init__(self, folder: Path | str, max_num_timeout: int = 3):
        super().__init__(folder)
        self.max_num_timeout = max_num_timeout
        self.from_slurm: dict[str, Any] = {}

    @classmethod
    def affinity(cls) -> int:
        """It is used only where it is named, so that installing it changes no other code's cluster."""
        return -1

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return _ParameterNames()

    def _internal_update_parameters(self, **kwargs: Any) -> None:
        options.check_names(kwargs, _PARAMETERS)
        super()._internal_update_parameters(**kwargs)

    def _internal_process_submissions(self, delayed_submissions: list[utils.DelayedSubmission]) -> list[core.Job[Any]]:
        root = utils.JobPaths.get_first_id_independent_folder(self.folder)
        root.mkdir(parents=True, exist_ok=True)
        given = {**self.from_slurm, **self.parameters}
        token, is_array = secrets.token_hex(4), len(delayed_submissions) > 1
        submission = launcher.Submission(
            folder=str(self.folder),
            drafts=str(root / f".{token}"),
            array_id=token if is_array else None,
            tasks_per_node=max(1, given.get("tasks_per_node", 1)),
            merges_streams=given.get("stderr_to_stdout", False),
        )
        indices = range(len(delayed_submissions))
        drafts = [submission.draft(index) for index in indices]
        members = [Member({launcher.INDEX_KEY: str(index)} if is_array else {}) for index in indices]
        try:
            for delayed, draft in zip(delayed_submissions, drafts):
                delayed.set_timeout(given.get("timeout_min", 0), self.max_num_timeout)
                draft.touch(0o600, exist_ok=False)
                delayed.dump(draft)
            job_options = _job_options(given, submission.tasks_per_node)
            job_options["name"] = job_options.get("name") or calls.name_of(delayed_submissions[0].function)
            job_options = calls.in_this_interpreter(job_options, [launcher.__file__, root])
            jobs = submit_batch(
                [sys.executable, "-m", launcher.__name__, submission.to_json()], members, job_options, None
            )
        except BaseException as error:
            for draft in drafts:
                draft.unlink(missing_ok=True)
            if isinstance(error, Error):
                raise utils.FailedSubmissionError(str(error)) from error
            raise
        tasks = range(submission.tasks_per_node * int(given.get("nodes", 1)))
        made: list[core.Job[Any]] = []
        for index, job in enumerate(jobs):
            each: GpudibsJob[Any] = GpudibsJob(self.folder, submission.job_id(job.id, index), tasks, job)
            submission.place_pickle(index, each.paths.submitted_pickle)
            each._id_file.write_text(f"{job.pool}\n{job.id}")
            made.append(each)

        return made


def _job_options(given: Mapping[str, Any], tasks_per_node: int) -> dict[str, Any]:
    """An option under its own name wins over the parameter of submitit's that maps to it."""
    mapped: dict[str, Any] = {"gpus": given.get("gpus_per_node"), "max_running": given.get("array_parallelism")}
    if mapped["gpus"] is None and "gpus_per_task" in given:
        mapped["gpus"] = given["gpus_per_task"] * tasks_per_node
    if given.get("mem_gb"):
        mapped["mem"] = f"{math.ceil(given['mem_gb'] * 1024)}M"
    if given.get("cpus_per_task"):
        mapped["cpus"] = given["cpus_per_task"] * tasks_per_node
    delay_s = given.get("signal_delay_s", 90)
    if given.get("timeout_min"):
        mapped["time"] = f"{round(given['timeout_min'] * 60)}s"
        delay_s = given.get("signal_delay_s", min(delay_s, given["timeout_min"] * 30))
    mapped.update((name, value) for name, value in given.items() if name not in _MAPPED)
    if mapped.get("time") or mapped.get("preemptible"):
        mapped["signal"] = f"{JobEnvironment.USR_SIG}@{round(delay_s)}s"
    if not isinstance(mapped.get("setup", ""), str):
        mapped["setup"] = "\n".join(mapped["setup"])
    return mapped


_update_parameters = AutoExecutor._internal_update_parameters


def _update_with_slurm_parameters(self: AutoExecutor, **kwargs: Any) -> None:
    """`AutoExecutor` would drop `slurm_gres` and its kin unseen. For any other cluster, this changes nothing."""
    if isinstance(self._executor, GpudibsExecutor):
        own = [name for name in kwargs if name.startswith("gpudibs_")]
        options.check_names(own, [f"gpudibs_{name}" for name in _PARAMETERS], NameError)
        old_names = self._deprecated_args
        renamed = {old_names.get(name, name): value for name, value in kwargs.items()}
        self._executor.from_slurm.update(slurm_parameters.translate(renamed))
    _update_parameters(self, **kwargs)


AutoExecutor._internal_update_parameters = _update_with_slurm_parameters  # type: ignore[method-assign, unused-ignore]
