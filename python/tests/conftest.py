import signal

import pytest
from lab import gpudibs_json

# A shell starts a background job with Ctrl-C ignored, and the drivers under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    gpudibs_json("cancel", "--status", "queued,starting,running")
