"""Where Hydra looks for the launcher.

Hydra may run this file several times, and outside `sys.modules`. So all that is pickled is defined elsewhere.
"""

from hydra.core.config_store import ConfigStore

from gpudibs.hydra_plugin.config import GpudibsLauncherConf
from gpudibs.hydra_plugin.launcher import BatchLauncher


class GpudibsLauncher(BatchLauncher):
    """Hydra takes a launcher only from a module of `hydra_plugins`."""


ConfigStore.instance().store(group="hydra/launcher", name="gpudibs", node=GpudibsLauncherConf, provider="gpudibs")
