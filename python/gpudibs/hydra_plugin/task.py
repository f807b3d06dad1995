"""What each job of a multirun calls."""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, flag_override

from .. import worker

#: The attribute by which a task's exception carries Hydra's record of the run.
FAILED_RUN = "_gpudibs_failed_run"


@dataclass
class Task:
    context: HydraContext
    function: TaskFunction
    singletons: Any
    sweep_dir: Path
    submitted_from: Path

    def __call__(self, config: DictConfig, number: int) -> JobReturn:
        Singleton.set_state(self.singletons)
        setup_globals()
        output = Path(os.environ["GPUDIBS_OUTPUT"])
        is_first_rank = not worker.is_further_rank() and os.environ.get("NODE_RANK", "0") == "0"
        with flag_override(config, ["struct", "readonly"], False):
            config.hydra.job.id, config.hydra.job.num = os.environ["GPUDIBS_JOB_ID"], number
            if not self.sweep_dir.is_dir():
                # From a host without the shared disk, only this folder comes back.
                config.hydra.sweep.dir = str(output)
            elif Path.cwd() != self.submitted_from:
                config.hydra.sweep.dir = str(self.sweep_dir)
            # Lightning starts further ranks in this folder, and Hydra's paths start from it.
            config.hydra.runtime.cwd = os.getcwd()
            if not is_first_rank:
                config.hydra.output_subdir = None
        returned = run_job(
            hydra_context=self.context,
            task_function=self._call_function,
            config=config,
            job_dir_key="hydra.sweep.dir",
            job_subdir_key="hydra.sweep.subdir",
        )
        try:
            value = returned.return_value
        except Exception as error:
            # The task's exception goes on, so that the job fails and can be retried.
            returned.return_value = None
            vars(error)[FAILED_RUN] = returned
            raise
        if is_first_rank:
            _write_metrics(value, output)
        return returned

    def _call_function(self, config: DictConfig) -> Any:
        """A task that ends with `sys.exit(0)` has completed."""
        try:
            return self.function(config)
        except SystemExit as error:
            if error.code:
                raise


def _write_metrics(value: object, output: Path) -> None:
    """Has `gpudibs results` show the numbers that the task returns, unless it has written its own."""
    if isinstance(value, (list, tuple)):
        value = {f"return_value.{at}": item for at, item in enumerate(value)}
    named = value if isinstance(value, Mapping) else {"return_value": value}
    # A loss is often still a tensor.
    plain = {str(name): it.item() if getattr(it, "shape", None) == () else it for name, it in named.items()}
    metrics = {name: float(it) for name, it in plain.items() if isinstance(it, numbers.Real)}
    if metrics and not any(output.glob("metrics.*")):
        (output / "metrics.json").write_text(json.dumps(metrics))
