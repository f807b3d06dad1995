"""The program of one task of a submitit job."""

from __future__ import annotations

import os
from pathlib import Path

from submitit import JobEnvironment, helpers
from submitit.core import utils
from submitit.core.submission import process_job

from ..worker import open_own


def _keep_torch_on_own_cards() -> None:
    """submitit's helper for `torch.distributed` expects Slurm, and is mended for this process.

    It would refuse the variables that gpudibs has set, and select the host's card with the task's rank, which may be
    another job's.
    """
    export = helpers.TorchDistributedEnvironment.export
    # On AMD cards, HIP's mask wins over CUDA's.
    names = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
    masks = {name: os.environ[name].split(",") for name in names if name in os.environ}

    def export_own(
        self: helpers.TorchDistributedEnvironment, set_cuda_visible_devices: bool = True, overwrite: bool = False
    ) -> helpers.TorchDistributedEnvironment:
        if set_cuda_visible_devices:
            os.environ.update({name: cards[self.local_rank % len(cards)] for name, cards in masks.items()})
        return export(self, set_cuda_visible_devices=False, overwrite=True)

    helpers.TorchDistributedEnvironment.export = export_own  # type: ignore[method-assign, unused-ignore]


def main() -> None:
    paths = JobEnvironment().paths
    open_own(paths.submitted_pickle).close()
    _keep_torch_on_own_cards()
    # submitit writes each pickle through this function, with the job's umask.
    dump = utils.cloudpickle_dump

    def dump_privately(obj: object, filename: str | Path) -> None:
        Path(filename).touch(0o600)
        dump(obj, filename)

    utils.cloudpickle_dump = dump_privately
    process_job(os.environ["SUBMITIT_FOLDER"])


if __name__ == "__main__":
    main()
