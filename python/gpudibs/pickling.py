"""Pickling a function and its arguments."""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import types
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO):
        super().__init__(file)
        #: The functions and classes that have been met and belong to the main script, by their names there.
        self.of_main: dict[str, object] = {}

    def reducer_override(self, value: object) -> Any:
        name = value.__qualname__ if isinstance(value, (type, types.FunctionType)) else ""
        if name and value.__module__ == "__main__" and vars(sys.modules["__main__"]).get(name) is value:
            self.of_main[name] = value
        # cloudpickle drops the file name from code, and a traceback would then show no source.
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dumps(value: object, what: str) -> bytes:
    """Pickles the value, and after it what it takes from the main script. `what` is what to call it in an error."""
    file = io.BytesIO()
    try:
        pickler = _Pickler(file)
        pickler.dump(value)
        pickler.dump(dict(pickler.of_main))
    except Exception as error:
        raise pickle.PicklingError(f"{what} cannot be pickled, so no job is submitted: {error}") from error
    return file.getvalue()
