"""Running the `gpudibs` program."""

from __future__ import annotations

import functools
import json
import logging
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, Any, Optional, Union

from .errors import Error

PathLike = Union[str, "os.PathLike[str]"]
#: A pool's folder, or `None` for the one that the program finds.
Pool = Optional[PathLike]

log = logging.getLogger("gpudibs")


@functools.cache
def path() -> str:
    """The program that was installed with this package, even if its environment is not active."""
    # Importing this takes longer than the rest of the package.
    from importlib import metadata

    installed = (file for found in metadata.distributions(name="gpudibs") for file in found.files or ())
    own = [str(file.locate()) for file in installed if file.name == "gpudibs"]
    program = next(filter(None, map(shutil.which, [*own, "gpudibs"])), None)
    if program is None:
        raise Error("the program gpudibs is neither beside this package nor on the PATH", hint="install the wheel")
    return os.path.abspath(program)


def command_line(pool: Pool, arguments: Sequence[str]) -> list[str]:
    return [path(), *([] if pool is None else [f"--pool={os.fspath(pool)}"]), *arguments]


@dataclass
class Reply:
    exit_code: int
    stdout: bytes
    stderr: str

    def json(self) -> dict[str, Any]:
        """The object that the command has printed, unless that is an error."""
        if not self.stdout.rstrip().endswith(b"}"):
            raise self.error()
        printed: dict[str, Any] = json.loads(self.stdout)
        if "error" in printed:
            raise Error.from_json(printed["error"])
        return printed

    def error(self) -> Error:
        """For a command that has failed, and has printed no error object."""
        return Error(self.stderr.strip() or f"gpudibs exited with {self.exit_code}")


def run(
    pool: Pool,
    arguments: Sequence[str],
    stdin: bytes = b"",
    variables: Mapping[str, str] | None = None,
    on_interrupt: Callable[[Reply], object] | None = None,
    as_json: bool = True,
) -> Reply:
    """Runs a command. If Ctrl-C comes meanwhile, `on_interrupt` learns what it has done until then."""
    # Unlike pipes, files keep all of the output if this thread is interrupted.
    with TemporaryFile() as stdout, TemporaryFile() as stderr:
        # In a session of its own it gets one Ctrl-C, from here, whether a terminal or a notebook has sent that.
        process = subprocess.Popen(
            command_line(pool, ["--json", *arguments] if as_json else arguments),
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            env={**os.environ, **(variables or {})},
            start_new_session=True,
        )
        with process:
            try:
                process.communicate(stdin)
            except BaseException:
                process.send_signal(signal.SIGINT)
                reply = _reply_of(process.wait(), stdout, stderr)
                if on_interrupt:
                    on_interrupt(reply)
                raise
        return _reply_of(process.returncode, stdout, stderr)


def _reply_of(exit_code: int, stdout: IO[bytes], stderr: IO[bytes]) -> Reply:
    stdout.seek(0)
    stderr.seek(0)
    reply = Reply(exit_code, stdout.read(), stderr.read().decode(errors="replace"))
    for line in reply.stderr.splitlines():
        log.log(logging.WARNING if line.startswith("warning: ") else logging.DEBUG, "%s", line)
    return reply
