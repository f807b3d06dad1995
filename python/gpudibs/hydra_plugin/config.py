"""`hydra.launcher`, which has a key for each option of `gpudibs submit`."""

from dataclasses import field, make_dataclass
from typing import Any

from ..options import NAMES

GpudibsLauncherConf = make_dataclass(
    "GpudibsLauncherConf",
    [
        ("_target_", str, field(default="hydra_plugins.gpudibs_launcher.GpudibsLauncher")),
        ("env", dict[str, Any], field(default_factory=dict)),
        *((name, Any, field(default=None)) for name in NAMES if name != "env"),
    ],
)
# Configs are pickled, and with them this class, by its module and its name.
GpudibsLauncherConf.__module__ = __name__
