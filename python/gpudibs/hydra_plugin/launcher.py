"""The launcher. A multirun is one batch, with a job for each set of overrides."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from ..calls import Call
from ..errors import Error
from ..executor import Executor, Future
from ..jobs import Job
from .task import FAILED_RUN, Task

log = logging.getLogger(__name__)


class BatchLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        plain = {name: OmegaConf.to_object(it) if OmegaConf.is_config(it) else it for name, it in options.items()}
        self._options: dict[str, Any] = {name: value for name, value in plain.items() if value is not None}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._context, self._task_function, self._config = hydra_context, task_function, config
        self._options.setdefault("name", config.hydra.job.name)
        self._first_job: Job | None = None

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        sweep_dir = Path(self._config.hydra.sweep.dir).absolute()
        sweep_dir.mkdir(parents=True, exist_ok=True)
        task = Task(self._context, self._task_function, Singleton.get_state(), sweep_dir, Path.cwd())
        # The configs are composed now, so that a later edit of their files changes no job that waits.
        configs = [self._context.config_loader.load_sweep_config(self._config, list(it)) for it in job_overrides]
        each = [
            Call((config, number), params=_params_of(overrides))
            for number, (config, overrides) in enumerate(zip(configs, job_overrides), initial_job_idx)
        ]
        with Executor(**self._options) as executor:
            try:
                futures = executor.submit_calls(task, each, join=self._first_job)
            except Error as refusal:
                # Hydra prints this kind without a traceback.
                raise CompactHydraException(f"gpudibs: {refusal}") from None
            self._first_job = self._first_job or futures[0].job
            log.info("Launched %d jobs with gpudibs, into %s", len(futures), sweep_dir)
            for number, (future, overrides) in enumerate(zip(futures, job_overrides), initial_job_idx):
                log.info("\t#%d %s : %s", number, future.job.id[-8:], " ".join(filter_overrides(overrides)))
        return [_return_of(future, config) for future, config in zip(futures, configs)]


def _params_of(overrides: Sequence[str]) -> dict[str, str]:
    """The overrides with keys that gpudibs takes, less Hydra's own."""
    params = {}
    for override in overrides:
        key, _, value = override.partition("=")
        name = re.sub(r"[^\w.-]", ".", key.lstrip("+~"), flags=re.ASCII)
        if not name.startswith(("hydra.", "gpudibs.")):
            params[name if name[:1].isalpha() else f"_{name}"] = "~" if key.startswith("~") else value
    return params


def _return_of(future: Future[JobReturn], config: DictConfig) -> JobReturn:
    """A job without a result is a failed run, so that a sweeper can go on with the others."""
    try:
        return future.result()
    except Exception as error:
        failed: JobReturn = vars(error).pop(FAILED_RUN, None) or JobReturn(
            overrides=list(config.hydra.overrides.task),
            cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
            hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
            task_name=config.hydra.job.name,
            status=JobStatus.FAILED,
        )
        failed.return_value = error.with_traceback(None)
        return failed
