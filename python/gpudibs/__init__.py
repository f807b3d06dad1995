"""Run jobs on a lab's GPUs from Python. All of it works through the `gpudibs` program and its JSON.

job = gpudibs.submit(["python", "train.py"], gpus=2, time="8h")

with gpudibs.Executor(time="1h") as executor:
    losses = list(executor.map(train, [0.1, 0.01]))
"""

from .cards import Gpu, gpus
from .errors import (
    Error,
    JobCancelled,
    JobError,
    JobFailed,
    JobLost,
    JobOutOfMemory,
    JobSkipped,
    JobTimeout,
    RemoteTraceback,
)
from .executor import Executor, Future
from .jobs import Job, job
from .options import Options
from .submitting import submit

__all__ = [
    "Error",
    "Executor",
    "Future",
    "Gpu",
    "Job",
    "JobCancelled",
    "JobError",
    "JobFailed",
    "JobLost",
    "JobOutOfMemory",
    "JobSkipped",
    "JobTimeout",
    "Options",
    "RemoteTraceback",
    "gpus",
    "job",
    "submit",
]
