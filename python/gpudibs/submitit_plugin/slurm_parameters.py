"""Reading the `slurm_…` parameters of code that was written for Slurm, which submitit hands to no other cluster."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

_PREFIX = "slurm_"
_RENAMED = {
    "job_name": "name",
    "time": "timeout_min",
    "ntasks_per_node": "tasks_per_node",
    "num_gpus": "gpus_per_node",
}
_SAME = (
    *("name", "timeout_min", "nodes", "tasks_per_node", "cpus_per_task", "gpus_per_node", "gpus_per_task"),
    *("mem", "mem_gb", "array_parallelism", "signal_delay_s", "stderr_to_stdout", "setup"),
)
#: Without these, a job would not do what its code means.
_REFUSED = ("dependency", "teardown")


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of this executor that stand for the `slurm_…` among `given`. Warns of those that have none."""
    parameters, left_out = {}, []
    for key, value in given.items():
        name = key.removeprefix(_PREFIX)
        if name == key or value is None:
            continue
        gpus = re.fullmatch(r"gpu(?::[A-Za-z][\w.-]*)?(?::(\d+))?", value) if name == "gres" else None
        if name in _REFUSED or (name == "time" and not isinstance(value, (int, float))):
            raise ValueError(f"{key}={value!r} cannot be honoured on the cluster gpudibs")
        if gpus:
            parameters["gpus_per_node"] = int(gpus[1] or 1)
        elif _RENAMED.get(name, name) in _SAME:
            parameters[_RENAMED.get(name, name)] = value
        else:
            left_out.append(key)
    if left_out:
        warnings.warn(f"left out on the cluster gpudibs: {', '.join(left_out)}", stacklevel=4)
    return parameters
