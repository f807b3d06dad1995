"""`snakemake --executor gpudibs`. A workflow's jobs are one batch, with their wildcards as parameters."""

import asyncio
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Optional

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

import gpudibs
from gpudibs import jobs, options
from gpudibs.events import Event, Watcher, is_last
from gpudibs.submitting import Member, submit_batch

#: Before an option of `gpudibs submit`, in the name of a resource.
_PREFIX = "gpudibs_"
#: Each job runs Snakemake again, whose own memory is no part of what a rule asks for.
_SNAKEMAKE_MB = 500
#: On TERM, the Snakemake in a job only waits for its rule's command. So a shell around it passes TERM on to that.
_WITH_TERM_FOR_ALL = ("bash", "-c", """trap 'trap "" TERM; kill -TERM 0; wait' TERM; "$0" & wait $!""")
#: The events are in memory, so looking at them costs nothing.
_PAUSE_S = 0.1


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    pool: Optional[str] = field(default=None, metadata={"help": "The pool's folder, if it is not your usual one."})
    batch: Optional[str] = field(default="snakemake", metadata={"help": "The name of the workflow's batch."})


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        self._events: dict[str, Event] = {}
        self._unfinished: dict[str, gpudibs.Job] = {}
        self._first_job: Optional[gpudibs.Job] = None
        self._watcher = Watcher(self._events.__setitem__)

    def run_job(self, job: JobExecutorInterface) -> None:
        script = self.get_jobscript(job)
        self.write_jobscript(job, script)
        settings = {"pool": self.executor_settings.pool, "batch": self.executor_settings.batch}
        try:
            given = {**settings, "name": job.name, "env": self.envvars(), **_options_of(job)}
            given["require"] = [script, *options.as_list(given.get("require"))]
            [submitted] = submit_batch([*_WITH_TERM_FOR_ALL, script], [Member(_params_of(job))], given, self._first_job)
        except (gpudibs.Error, TypeError) as error:
            # An exception would have Snakemake cancel the workflow's other jobs too.
            self.report_job_error(SubmittedJobInfo(job), msg=f"gpudibs cannot run a job of {job.name}: {error}. ")
            return
        self._first_job = self._first_job or submitted
        self._unfinished[submitted.id] = submitted
        self._watcher.add([submitted])
        self.logger.info(f"Job {job.jobid} is the gpudibs job {submitted.id}.")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=submitted.id))

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncGenerator[SubmittedJobInfo, None]:
        for active in active_jobs:
            job_id = str(active.external_jobid)
            event = self._events.get(job_id)
            if event is None or not is_last(event):
                yield active
                continue
            del self._events[job_id], self._unfinished[job_id]
            if isinstance(event, gpudibs.Error):
                self.report_job_error(active, msg=f"{event}. ")
            elif event["status"] == "completed":
                self.report_job_success(active)
            else:
                message = f"The gpudibs job {job_id} ended as {event['status']}: {event['reason']}. "
                self.report_job_error(active, msg=message, aux_logs=[event["stdout_log"], event["stderr_log"]])

    async def sleep(self) -> None:
        await asyncio.sleep(_PAUSE_S)

    def cancel_jobs(self, active_jobs: list[SubmittedJobInfo]) -> None:
        """`active_jobs` lacks the jobs that are being checked at this moment, so it is not used."""
        jobs.cancel(list(self._unfinished.values()))

    def shutdown(self) -> None:
        super().shutdown()
        self._watcher.close()


def _options_of(job: JobExecutorInterface) -> dict[str, Any]:
    resources = dict(job.resources.items())
    mapped: dict[str, Any] = {"gpus": resources.get("gpu", 0), "gpu_model": resources.get("gpu_model")}
    mapped["cpus"] = job.threads or None
    if resources.get("runtime"):
        mapped["time"] = f"{resources['runtime']}m"
    if isinstance(resources.get("mem_mb"), int) and resources["mem_mb"] and not _is_memory_guessed(job):
        mapped["mem"] = f"{resources['mem_mb'] + _SNAKEMAKE_MB}M"
    own = {name.removeprefix(_PREFIX): value for name, value in resources.items() if name.startswith(_PREFIX)}
    options.check_names(own)
    flags = {name: str(own[name]).lower() in ("1", "true") for name in own if name in options.FLAGS}
    return {**mapped, **own, **flags}


def _is_memory_guessed(job: Any) -> bool:
    """Where nobody has asked for memory, Snakemake guesses 1 GB or more. As a limit, that would kill most trainings."""
    from snakemake.resources import Resources

    def is_guessed(rule: Any) -> bool:
        asked = [it.raw for name, it in rule.resources.items() if name.startswith("mem")]
        return asked == [Resources.DEFAULTS["full"]["mem"]]

    return any(is_guessed(each.rule) for each in (job.jobs if job.is_group() else [job]))


def _params_of(job: Any) -> dict[str, str]:
    wildcards = {} if job.is_group() else job.wildcards_dict
    return {name: str(value) for name, value in wildcards.items() if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)}
