"""Pickling a function and its arguments."""

from __future__ import annotations

import io
import marshal
import pickle
import types
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        """cloudpickle drops the file name from code, and a traceback would then show no source."""
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: object, what: str) -> bytes:
    """`what` is what to call the value in an error."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except Exception as error:
        raise pickle.PicklingError(f"{what} cannot be pickled, so no job is submitted: {error}") from error
    return file.getvalue()
