"""A `concurrent.futures.Executor` that makes each call in a job of its own."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from . import calls, jobs, results
from .calls import Call
from .errors import Error
from .events import Event, Watcher, is_last
from .jobs import Job
from .options import Options, check_names

if TYPE_CHECKING:
    from typing_extensions import ParamSpec, Self, Unpack

    P = ParamSpec("P")

T = TypeVar("T")


class Future(concurrent.futures.Future[T]):
    """The result of one job. Unlike other futures, it can be cancelled while it runs."""

    def __init__(self, job: Job):
        super().__init__()
        self.job = job
        self._is_running = False
        self._is_cancel_requested = False
        self._settling = threading.RLock()

    def running(self) -> bool:
        return self._is_running and not self.done()

    def cancel(self) -> bool:
        """Ends the job. Returns false if it has ended in another way first."""
        if not self.done():
            self._is_cancel_requested = True
            self.job.cancel()
            self._take(self.job.info())
        return self.cancelled()

    def _take(self, event: Event) -> None:
        with self._settling:
            if self.done():
                return
            if isinstance(event, Error):
                self.set_exception(event)
            elif not event["finished"]:
                self._is_running = event["status"] != "queued"
            elif event["status"] == "cancelled" and self._is_cancel_requested:
                super().cancel()
                self.set_running_or_notify_cancel()
            else:
                try:
                    value = results.load(event)
                except BaseException as error:
                    self.set_exception(error)
                else:
                    self.set_result(value)


@dataclass
class _InputFile:
    """It is deleted once all of its jobs have completed. Any other job may be retried, so that is left to `prune`."""

    path: Path
    jobs_left: int


class Executor(concurrent.futures.Executor):
    """Runs functions on the pool's GPUs, in this interpreter and environment. All of its jobs are one batch.

    The keywords are the options of `gpudibs submit`, for each job.
    """

    def __init__(self, **options: Unpack[Options]):
        check_names(options)
        self._options = options
        self._lock = threading.RLock()
        self._first_job: Job | None = None
        self._unfinished: dict[str, Future[Any]] = {}
        self._input_files: dict[str, _InputFile] = {}
        self._watcher = Watcher(self._on_event)
        self._is_shut_down = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Returns once the job has started or is queued."""
        return self.submit_calls(fn, [Call(args, kwargs)])[0]

    def submit_calls(self, fn: Callable[..., T], each: Sequence[Call], join: Job | None = None) -> list[Future[T]]:
        """Submits a job for each call, with one run of the program. `join` is a job whose batch they are to be in."""
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not each:
                return []
            submitted = calls.submit(fn, each, self._options, join or self._first_job)
            futures: list[Future[T]] = [Future(job) for job in submitted.jobs]
            self._unfinished.update((future.job.id, future) for future in futures)
            self._first_job = self._first_job or submitted.jobs[0]
            if submitted.input_file is not None:
                input_file = _InputFile(submitted.input_file, len(futures))
                self._input_files.update((job.id, input_file) for job in submitted.jobs)
            self._watcher.add(submitted.jobs)
            return futures

    def map(  # type: ignore[override, unused-ignore]
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[T]:
        """Submits all calls at once, `chunksize` to a job, and gives their results in order.

        If the iterator is left early, the jobs that still wait are cancelled.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be 1 or more")
        deadline, items = None if timeout is None else time.monotonic() + timeout, list(zip(*iterables))
        starts = range(0, len(items), chunksize)
        if chunksize == 1:
            each = [Call(items[at], params={"item": str(at)}) for at in starts]
            return _results_in_order(self.submit_calls(fn, each), deadline)
        in_turn = functools.wraps(fn, ["__name__"], [])(lambda chunk: [fn(*args) for args in chunk])
        each = [Call([items[at : at + chunksize]], params={"item": str(at)}) for at in starts]
        return itertools.chain.from_iterable(_results_in_order(self.submit_calls(in_turn, each), deadline))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """`cancel_futures` cancels the jobs that have not started."""
        with self._lock:
            self._is_shut_down = True
        if cancel_futures:
            _cancel(list(self._unfinished.values()), only_queued=True)
        self._watcher.close()
        if wait:
            self._watcher.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> Literal[False]:
        """Waits for the jobs. Ctrl-C, in the block or during that wait, cancels them all."""
        try:
            if isinstance(error, KeyboardInterrupt):
                self.cancel_all()
            self.shutdown()
        except KeyboardInterrupt:
            if not isinstance(error, KeyboardInterrupt):
                self.cancel_all()
                self.shutdown()
            raise
        return False

    def cancel_all(self) -> None:
        """Ends each of its unfinished jobs, running or not."""
        _cancel(list(self._unfinished.values()), only_queued=False)

    def _on_event(self, job_id: str, event: Event) -> None:
        future = self._unfinished.get(job_id)
        if future is None:
            return
        if is_last(event):
            del self._unfinished[job_id]
            input_file = self._input_files.pop(job_id, None)
            if input_file is not None and not isinstance(event, Error) and event["status"] == "completed":
                input_file.jobs_left -= 1
                if input_file.jobs_left == 0:
                    with contextlib.suppress(OSError):
                        input_file.path.unlink()
        future._take(event)


def _cancel(futures: Sequence[Future[Any]], only_queued: bool) -> None:
    unfinished = [future for future in futures if not future.done()]
    for future in unfinished:
        future._is_cancel_requested = True
    jobs.cancel([future.job for future in unfinished], only_queued=only_queued)


def _results_in_order(futures: list[Future[T]], deadline: float | None) -> Iterator[T]:
    # A result is let go as soon as it has been given.
    futures.reverse()
    try:
        while futures:
            yield futures[-1].result(None if deadline is None else deadline - time.monotonic())
            futures.pop()
    finally:
        # A driver that dies leaves its jobs.
        if not sys.is_finalizing():
            _cancel(futures[::-1], only_queued=True)
