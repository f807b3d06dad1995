"""The program of an executor's job: it reads a call from standard input, makes it, and leaves the result.

It is run by its path and imports as little as it can, since that time is paid for each job.
"""

from __future__ import annotations

# This is `pickle` less its Python half, which would add a third to the start of an interpreter.
import _pickle as pickle
import io
import os
import sys

#: In the job's folder for results: a pickled header, and after it the pickled value or exception.
RESULT_FILE = "result.pickle"
#: `PID:FD` of the call, for the processes that the job starts by running this program again, as Lightning does.
_CALL_VARIABLE = "GPUDIBS_CALL"


def open_own(path: str | os.PathLike[str]) -> io.BufferedReader:
    """Loading a pickle runs code, so this opens only a file that no other user can have written."""
    file = open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")  # noqa: SIM115
    about = os.fstat(file.fileno())
    if about.st_uid != os.geteuid() or about.st_mode & 0o022:
        file.close()
        raise PermissionError(f"{path} is not loaded, since another user owns it or can write to it")
    return file


def is_further_rank() -> bool:
    """Whether this process has been started by the job's first, to make the same call beside it."""
    return os.environ.get(_CALL_VARIABLE, "").startswith(f"{os.getppid()}:")


def _read_kept_call() -> bytes:
    with open("/proc/{}/fd/{}".format(*os.environ[_CALL_VARIABLE].split(":")), "rb") as file:
        return file.read()


def _read_call() -> bytes:
    if is_further_rank():
        return _read_kept_call()
    call = sys.stdin.buffer.read()
    if sys.stdin.seekable():
        kept = os.dup(0)
    else:
        import tempfile

        kept, path = tempfile.mkstemp()
        os.unlink(path)
        os.write(kept, call)
    os.environ[_CALL_VARIABLE] = f"{os.getpid()}:{kept}"
    return call


def _load(part: bytes | tuple[str, int], main_names: dict[str, object]) -> object:
    """A part is a pickle, or a file and the position of one there. What it has of the main script joins `main_names`."""
    with io.BytesIO(part) if isinstance(part, bytes) else open_own(part[0]) as file:
        file.seek(0 if isinstance(part, bytes) else part[1])
        unpickler = pickle.Unpickler(file)
        value = unpickler.load()
        main_names.update(unpickler.load())
    return value


def _call() -> object:
    version, function_part, arguments_part = pickle.loads(_read_call())
    if version != sys.version_info[:2]:
        raise RuntimeError(f"{sys.executable} is Python {sys.version.split()[0]} here, and was {version} at the submit")
    # `torch.save` and `multiprocessing` look the script's classes up in `__main__`, where they must not replace our names.
    script = sys.modules["__main__"] = type(sys)("__main__")
    script.__file__ = __file__
    arguments, function = _load(arguments_part, vars(script)), _load(function_part, vars(script))
    assert callable(function) and isinstance(arguments, tuple)
    return function(*arguments[0], **arguments[1])


def _names_of_script() -> dict[str, object]:
    """For a process that the job has started by `spawn` or `forkserver`, which runs this file as its main module."""
    names: dict[str, object] = {}
    for part in reversed(pickle.loads(_read_kept_call())[1:]):
        _load(part, names)
    return names


def _dump(value: object, file: io.BufferedWriter) -> None:
    """Tries without cloudpickle first, which is slow to import, unless the call has needed it."""
    if "cloudpickle" not in sys.modules:
        start = file.tell()
        try:
            return pickle.dump(value, file, protocol=-1)
        except (pickle.PicklingError, AttributeError, TypeError):
            file.seek(start)
            file.truncate()
    import cloudpickle

    try:
        cloudpickle.dump(value, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise pickle.PicklingError(f"the function has returned, but its value cannot be pickled: {error}") from error


def _pickled_or_none(value: object) -> bytes | None:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:
        return None


def _write_result(path: str, header: tuple[int, str | None], value: object) -> None:
    draft = os.path.join(os.path.dirname(path), f".{RESULT_FILE}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            pickle.dump(header, file)
            _dump(value, file)
    except BaseException:
        os.unlink(draft)
        raise
    os.replace(draft, path)


def main() -> None:
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    del sys.argv[1:]
    if is_further_rank() or os.environ.get("NODE_RANK", "0") != "0":
        _call()
        return
    path, attempt = os.path.join(os.environ["GPUDIBS_OUTPUT"], RESULT_FILE), int(os.environ["GPUDIBS_ATTEMPT"])
    try:
        _write_result(path, (attempt, None), _call())
    except Exception as error:
        import traceback

        # Many exceptions cannot be made again from their arguments, so their parts go along.
        parts = [_pickled_or_none(part) for part in (error, type(error), error.args, vars(error))]
        _write_result(path, (attempt, traceback.format_exc()), parts)
        raise


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    globals().update(_names_of_script())
