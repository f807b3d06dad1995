"""Turning calls of a function into jobs of `worker.py`."""

from __future__ import annotations

import itertools
import os
import pickle
import site
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import pickling, program, worker
from .jobs import Job
from .options import as_list, variables_of
from .submitting import Member, submit_batch

#: Pickles go as the jobs' standard input, up to this much for one job and for all together. Larger ones go by a file.
_MOST_FOR_ONE = 6 << 20
_MOST_FOR_ALL = 32 << 20


@dataclass
class Call:
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = field(default_factory=dict)
    #: What `ls` and `results` show of it.
    params: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Submitted:
    jobs: list[Job]
    #: The file with the pickles, if they have needed one.
    input_file: Path | None


def submit(
    function: Callable[..., object], calls: Sequence[Call], options: Mapping[str, Any], join: Job | None
) -> Submitted:
    if not callable(function):
        raise TypeError(f"{function!r} is no function; `gpudibs.submit` runs a command")
    pickles = [pickling.dumps(function, f"the function {name_of(function)}")]
    pickles += [pickling.dumps((call.args, call.kwargs), f"an argument of {name_of(function)}") for call in calls]
    sizes = [len(pickles[0]) + len(arguments) for arguments in pickles[1:]]
    parts: Sequence[bytes | tuple[str, int]] = pickles
    input_file = None
    if max(sizes) > _MOST_FOR_ONE or sum(sizes) > _MOST_FOR_ALL:
        pool = options.get("pool") if join is None else join.pool
        input_file = Path(program.run(pool, ["keep-input"], b"".join(pickles)).json()["path"])
        parts = [(str(input_file), start) for start in itertools.accumulate(map(len, pickles[:-1]), initial=0)]
    members = [
        Member(call.params, pickle.dumps((sys.version_info[:2], parts[0], arguments)))
        for call, arguments in zip(calls, parts[1:])
    ]
    options = in_this_interpreter(options, [worker.__file__, *as_list(input_file)])
    options["name"] = options.get("name") or name_of(function)
    try:
        return Submitted(submit_batch([sys.executable, worker.__file__], members, options, join), input_file)
    except BaseException:
        if input_file is not None:
            input_file.unlink()
        raise


def in_this_interpreter(options: Mapping[str, Any], paths: Sequence[str | Path]) -> dict[str, Any]:
    """The options for a job that runs this interpreter, imports what it would, and needs these paths too.

    The folders to import from go by PYTHONPATH, which gpudibs turns to lead into a snapshot.
    """
    libraries = [Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in ("lib", "lib64")]
    libraries.append(Path(site.getusersitepackages()))
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)

    def is_found_anyway(folder: str) -> bool:
        return folder not in given and any(map(Path(folder).is_relative_to, libraries))

    variables = {**variables_of(options)}
    folders = [os.path.abspath(folder) for folder in sys.path]
    folders = [folder for folder in folders if os.path.exists(folder) and not is_found_anyway(folder)]
    variables["PYTHONPATH"] = os.pathsep.join([*map(str, as_list(variables.get("PYTHONPATH"))), *folders])
    return {**options, "env": variables, "require": [sys.executable, *paths, *as_list(options.get("require"))]}


def name_of(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
