"""Loading what an executor's job has left."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import RemoteTraceback, job_error
from .worker import RESULT_FILE, open_own


def load(info: Mapping[str, Any]) -> Any:
    """Returns the value of a finished job's function, or raises why there is none. `info` is its job object."""
    try:
        file = open_own(Path(info["output_dir"], RESULT_FILE))
    except FileNotFoundError:
        raise job_error(info) from None
    with file:
        attempt, traceback = pickle.load(file)
        if attempt != info["attempt"] or (traceback is None and info["status"] != "completed"):
            raise job_error(info)
        if traceback is None:
            return pickle.load(file)
        error = _exception_from(*pickle.load(file)) if info["status"] == "failed" else None
    where = f"in job {info['job_id']}, on {info['host']}:\n{traceback.rstrip()}"
    raise job_error(info) if error is None else error from RemoteTraceback(where)


def _exception_from(*parts: bytes | None) -> Exception | None:
    """`None` if not even its class is known here."""
    whole, kind, arguments, attributes = map(_loaded_or_none, parts)
    if kind is None:
        return None
    error: Exception = whole
    if not isinstance(error, kind):
        error = kind.__new__(kind)
        vars(error).update(attributes or {})
    if arguments is not None:
        error.args = arguments
    return error


def _loaded_or_none(part: bytes | None) -> Any:
    try:
        return pickle.loads(part or b"")
    except Exception:
        return None
