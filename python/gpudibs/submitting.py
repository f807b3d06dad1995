"""Submitting commands."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Union, overload

from . import jobs, program
from .errors import Error
from .jobs import Job
from .options import ALL_NAMES, CommandOptions, SweepOptions, check_names, invocation
from .program import PathLike, Reply

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: A program with its arguments, or shell text.
Command = Union[Sequence[Union[PathLike, float]], PathLike, None]


@overload
def submit(command: Command = None, **options: Unpack[CommandOptions]) -> Job: ...
@overload
def submit(command: Command = None, *, dry_run: Literal[True], **options: Unpack[SweepOptions]) -> dict[str, Any]: ...
@overload
def submit(command: Command = None, **options: Unpack[SweepOptions]) -> list[Job]: ...
def submit(command: Command = None, **options: Any) -> Job | list[Job] | dict[str, Any]:
    """Starts a job on the best idle GPU, or queues it. Each option of `gpudibs submit` is a keyword.

    A sweep or a script's array returns a list of jobs, and a dry run the object that the program prints.
    """
    check_names(options, ALL_NAMES)
    if callable(command):
        raise TypeError("a command is needed here; `gpudibs.Executor` runs a function")
    stdin = options.get("stdin")
    if stdin is not None and not isinstance(stdin, (str, bytes)):
        raise TypeError("stdin must be the text or the bytes that the job is to read")
    flags = [] if stdin is None else ["--stdin"]
    printed = _run(command, options, flags, stdin.encode() if isinstance(stdin, str) else stdin or b"")
    if options.get("dry_run"):
        return printed
    return _jobs_in(printed) if "jobs" in printed else Job(printed)


@dataclass
class Member:
    """What sets one job of a batch apart from the others."""

    params: Mapping[str, str] = field(default_factory=dict)
    stdin: bytes | None = None


def submit_batch(
    command: Command, members: Iterable[Member], options: Mapping[str, Any], join: Job | None
) -> list[Job]:
    """Submits a job for each member, all or none. They make a new batch, or are added to that of `join`."""

    def line(member: Member) -> str:
        stdin = None if member.stdin is None else base64.b64encode(member.stdin).decode()
        return json.dumps({"params": list(member.params.items()), "stdin_base64": stdin})

    if join is not None:
        options = {**options, "batch": None, "join": join, "pool": join.pool}
    return _jobs_in(_run(command, options, ["--jobs-from=-"], "\n".join(map(line, members)).encode()))


def _run(command: Command, options: Mapping[str, Any], flags: list[str], stdin: bytes) -> dict[str, Any]:
    """If the submit is interrupted or fails half-way, the caller gets no jobs, so those that it has made are ended.

    Jobs with a key stay: another submit may have made them, and the next one finds them.
    """

    def take_back(reply: Reply) -> None:
        with contextlib.suppress(Error):
            jobs.cancel([] if options.get("dry_run") or options.get("key") else _jobs_in(reply.json()))

    if isinstance(command, os.PathLike):
        command = [command]
    if isinstance(command, str):
        words = [f"--cmd={command}"]
    else:
        words = ["--", *(os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in command or ())]
    given = invocation(options)
    arguments = ["submit", *flags, *given.arguments, *words]
    reply = program.run(options.get("pool"), arguments, stdin, given.variables, take_back)
    printed = reply.json()
    if reply.exit_code != 0:
        take_back(reply)
        raise reply.error()
    return printed


def _jobs_in(printed: dict[str, Any]) -> list[Job]:
    return [Job(info) for info in printed.get("jobs", [printed])]
