"""Hearing of jobs' changes, from one `gpudibs events` process for any number of jobs."""

from __future__ import annotations

import contextlib
import json
import subprocess
import threading
from collections.abc import Callable, Iterable
from typing import Any, Union

from . import program
from .errors import Error
from .jobs import Job

#: A job object, or why the job can no longer be followed.
Event = Union[dict[str, Any], Error]

#: How often in a row the process may die without a line, before its jobs are given up.
_MOST_RESTARTS = 3


def is_last(event: Event) -> bool:
    return isinstance(event, Error) or bool(event["finished"])


class Watcher:
    """Calls `on_event` from a thread of its own, with a job's id and its news. All jobs must be in one pool."""

    def __init__(self, on_event: Callable[[str, Event], None]):
        self._on_event = on_event
        self._lock = threading.Lock()
        self._unfinished: dict[str, Job] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def add(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            new = {job.id: job for job in jobs}
            self._unfinished.update(new)
            if self._process is not None:
                self._send(self._process, new)
            elif new:
                process = self._start()
                self._thread = threading.Thread(target=self._listen, args=(process,), name="gpudibs", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Lets the process go once the jobs that were added have ended."""
        with self._lock:
            self._is_closed = True
            if self._process is not None:
                self._send(self._process, ())

    def join(self) -> None:
        """After `close`, waits until each job's last event has been handled."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _start(self) -> subprocess.Popen[bytes]:
        pool = next(iter(self._unfinished.values())).pool
        # Ctrl-C must not reach it. It ends by itself when this process does.
        self._process = subprocess.Popen(
            program.command_line(pool, ["events", "--stdin"]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._send(self._process, self._unfinished)
        return self._process

    def _send(self, process: subprocess.Popen[bytes], ids: Iterable[str]) -> None:
        assert process.stdin is not None
        # If the process has died, the thread starts another, which is told of all jobs.
        with contextlib.suppress(BrokenPipeError):
            if not process.stdin.closed:
                process.stdin.write("".join(f"{job_id}\n" for job_id in ids).encode())
                process.stdin.flush()
        # A forked child may keep the pipe open, so closing it would not do.
        if self._is_closed and not self._unfinished:
            process.terminate()

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        silent_deaths = 0
        while True:
            silent_deaths = 0 if self._read(process) else silent_deaths + 1
            with self._lock:
                with contextlib.suppress(BrokenPipeError), process:
                    self._process = None
                if self._unfinished and silent_deaths < _MOST_RESTARTS:
                    with contextlib.suppress(OSError):
                        process = self._start()
                        continue
                given_up, self._unfinished = self._unfinished, {}
            for job_id in given_up:
                self._on_event(job_id, Error(f"job {job_id} cannot be followed, since `gpudibs events` keeps failing"))
            return

    def _read(self, process: subprocess.Popen[bytes]) -> bool:
        """Returns when the process has exited, and says whether it has printed anything."""
        assert process.stdout is not None
        has_printed = False
        for line in process.stdout:
            if not line.endswith(b"\n"):
                break
            has_printed, printed = True, json.loads(line)
            job_id = printed["job_id"]
            event = Error.from_json(printed["error"]) if "error" in printed else printed
            with self._lock:
                if is_last(event):
                    self._unfinished.pop(job_id, None)
                    self._send(process, ())
            self._on_event(job_id, event)
        return has_printed
