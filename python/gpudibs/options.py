"""The options of `gpudibs submit` as keywords, and how they become a command line."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Optional, TypedDict, Union, get_type_hints

from .jobs import Job
from .program import PathLike, Pool

Duration = Union[str, timedelta, None]
Text = Union[str, None]
Texts = Union[str, Sequence[str], None]
Paths = Union[PathLike, Sequence[PathLike], None]
#: A text may be a product, or have a sweep's keys.
Count = Union[int, str, None]
Jobs = Union[Job, str, Sequence[Union[Job, str]], None]


class Options(TypedDict, total=False):
    """Each means the same as the option of `gpudibs submit` that has its name. `None` leaves one to its default."""

    pool: Pool
    profile: Text
    no_defaults: bool
    name: Text
    workdir: Optional[PathLike]
    require: Paths
    time: Duration
    idle_timeout: Duration
    grace: Duration
    signal: Text
    snapshot: bool
    artifact: Texts

    hold: bool
    at: Union[str, datetime, None]
    priority: Optional[int]
    after_ok: Jobs
    after_any: Jobs
    retries: Optional[int]
    resumes: Optional[int]
    on_end: Text

    gpus: Count
    host: Texts
    exclude_host: Texts
    sync: bool
    gpu_model: Text
    vendor: Text
    arch: Text
    min_compute: Union[str, float, None]
    min_cuda: Union[str, float, None]
    gpu_ids: Optional[Sequence[int]]
    min_free_mem_gb: Optional[float]
    share: Optional[float]
    max_util: Optional[int]
    allow_proc: bool
    strategy: Text
    cpus: Count
    mem: Text
    preemptible: bool
    no_preemptible: bool

    partition: Text
    qos: Text
    account: Text
    nodes: Count
    total_gpus: Count
    sbatch_option: Texts
    sbatch_template: Optional[PathLike]

    batch: Text
    max_running: Optional[int]
    on_batch_end: Text

    conda: Optional[PathLike]
    venv: Optional[PathLike]
    venv_activate: Optional[PathLike]
    conda_activate: Text
    setup: Text
    #: A value of `None` passes on the caller's own.
    env: Optional[Mapping[str, object]]
    clean_env: bool


class CommandOptions(Options, total=False):
    """Those, and the options that make no sense for a function."""

    cmd: Text
    script: PathLike | None
    key: Text
    now: bool
    #: What the job reads from its standard input.
    stdin: bytes | str | None


class SweepOptions(CommandOptions, total=False):
    """Those, and the options that make many jobs."""

    sweep: Mapping[str, Iterable[object]] | Texts
    each: Mapping[str, PathLike] | Texts
    table: Paths
    jobs_from: PathLike | None
    join: Job | str | None


NAMES = tuple(Options.__annotations__)
FLAGS = tuple(name for name, kind in get_type_hints(Options).items() if kind is bool)
ALL_NAMES = (*SweepOptions.__annotations__, "dry_run")


def check_names(options: Iterable[str], known: Collection[str] = NAMES, error: type[Exception] = TypeError) -> None:
    for name in options:
        if name not in known:
            nearest = ["max_running"] if name == "max_workers" else difflib.get_close_matches(name, known, 1)
            raise error(f"there is no option {name!r} here" + "".join(f"; did you mean {it!r}?" for it in nearest))


@dataclass
class Invocation:
    """The words and the variables that give the program some options."""

    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)


def invocation(options: Mapping[str, Any]) -> Invocation:
    """`pool` and `stdin` are left to the caller."""
    made = Invocation()
    is_sweep = any(options.get(name) for name in ("sweep", "each", "table"))
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool) and name in NAMES and name not in FLAGS:
            raise TypeError(f"{name} takes a value, and not {value}")
        if value is False and name in FLAGS and not name.startswith("no_"):
            made.arguments.append(flag.replace("--", "--no-"))
        if value is None or value is False or name in ("pool", "stdin"):
            continue
        if value is True:
            made.arguments.append(flag)
        elif name == "env":
            _add_variables(made, variables_of(options), is_sweep)
        elif isinstance(value, Mapping):
            made.arguments += [f"{flag}={key}={_axis(name, values)}" for key, values in value.items()]
        else:
            made.arguments += [f"{flag}={_text(item)}" for item in as_list(value)]
    return made


def as_list(value: Any) -> list[Any]:
    """The values of an option that may be given several times."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, (str, bytes)) else [value]


def variables_of(options: Mapping[str, Any]) -> Mapping[str, object]:
    variables = options.get("env") or {}
    if not isinstance(variables, Mapping):
        raise TypeError("env must be a mapping of names to values")
    return variables


def _add_variables(made: Invocation, variables: Mapping[str, object], is_sweep: bool) -> None:
    for name, value in variables.items():
        if value is not None and is_sweep and "{" in str(value):
            made.arguments.append(f"--env={name}={value}")
            continue
        # The values may be secret, and other users can read a command line.
        made.arguments.append(f"--env={name}")
        if value is not None:
            made.variables[f"GPUDIBS_VALUE_OF_{name}"] = _text(value)


def _axis(option: str, values: object) -> str:
    """A text has the syntax of the command line, and the items of a list are taken as they are."""
    if option != "sweep" or isinstance(values, str):
        return _text(values)
    return ",".join(re.sub(r"[\\,.\[({]", r"\\\g<0>", _text(value)) for value in as_list(values))


def _text(value: object) -> str:
    if isinstance(value, Job):
        return value.id
    if isinstance(value, timedelta):
        return f"{value // timedelta(milliseconds=1)}ms"
    if isinstance(value, datetime):
        return value.astimezone().isoformat(timespec="seconds")
    return os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)
