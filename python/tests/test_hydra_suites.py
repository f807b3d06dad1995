"""Hydra's own tests for launchers, from its wheel."""

from hydra.core.plugins import Plugins
from hydra.test_utils import launcher_common_tests as suites
from pytest import mark

# Each test ends by restoring the configs that were registered before it, so the plug-ins must be loaded by now.
Plugins.instance()


@mark.parametrize(("launcher_name", "overrides"), [("gpudibs", [])])
class TestLauncher(suites.LauncherTestSuite):
    pass


@mark.parametrize(("launcher_name", "overrides"), [("gpudibs", ["hydra.sweeper.max_batch_size=2"])])
class TestBatchedSweeper(suites.BatchedSweeperTestSuite):
    pass


@mark.parametrize(("task_launcher_cfg", "extra_flags"), [({}, ["--multirun", "hydra/launcher=gpudibs"])])
class TestIntegration(suites.IntegrationTestSuite):
    pass
