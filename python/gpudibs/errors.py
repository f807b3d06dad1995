"""What the package raises."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Mapping, Sequence
from typing import Any


class Error(Exception):
    """gpudibs has refused or failed. `code` is a stable word for the cause, such as `no_gpu_now`."""

    def __init__(self, message: str, code: str = "failed", hint: str | None = None, details: Sequence[str] = ()):
        super().__init__(message)
        self.message, self.code, self.hint, self.details = message, code, hint, list(details)

    @staticmethod
    def from_json(error: Mapping[str, Any]) -> Error:
        return Error(error["message"], error["code"], error["hint"], error["details"])

    def __str__(self) -> str:
        hint = [f"hint: {self.hint}"] if self.hint else []
        return "\n".join([self.message, *(f"  {line}" for line in self.details), *hint])


class JobError(Error):
    """A job has ended without a result. `code` is its state, and `job_id` its id."""

    job_id: str


class JobFailed(JobError):
    """Its process has crashed or exited, or has not started."""


class JobOutOfMemory(JobError):
    """It has run out of a card's memory, or of RAM."""


class JobTimeout(JobError):
    """It has reached its time limit or its idle timeout."""


class JobLost(JobError):
    """It has died with its supervisor, as when its host reboots."""


class JobCancelled(JobError, concurrent.futures.CancelledError):
    """It has been cancelled."""


class JobSkipped(JobError):
    """A job that it depends on has not completed."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception from a job. Its text is the traceback there."""


_BY_STATUS: dict[str, type[JobError]] = {
    "oom": JobOutOfMemory,
    "timeout": JobTimeout,
    "lost": JobLost,
    "cancelled": JobCancelled,
    "skipped": JobSkipped,
}


def job_error(info: Mapping[str, Any]) -> JobError:
    """The error for a job that has ended without a result. `info` is its job object."""
    status, job_id = info["status"], info["job_id"]
    reason = info["reason"] or "it has exited without returning from a function"
    hint = f"its output: gpudibs logs {job_id.rsplit('_', 1)[-1]}" if info["started_at"] else None
    error = _BY_STATUS.get(status, JobFailed)(f"job {job_id} ended as {status}: {reason}", status, hint)
    error.job_id = job_id
    return error
