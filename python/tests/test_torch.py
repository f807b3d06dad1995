"""Real distributed training, with gloo on the processor."""

import json
from pathlib import Path

import submitit
from lab import jobs_in, not_on_slurm, run

import gpudibs

LIGHTNING = """
    import json, os, hydra, lightning, torch
    from hydra.core.hydra_config import HydraConfig

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
        def training_step(self, batch, step):
            return self.layer(batch).sum()

    @hydra.main(version_base=None)
    def main(config):
        devices = int(os.environ["GPUDIBS_GPU_COUNT"])
        trainer = lightning.Trainer(accelerator="cpu", devices=devices, strategy="ddp", max_steps=1, barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
        total = trainer.strategy.reduce(torch.tensor(config.lr), reduce_op="sum").item()
        with open(f"{HydraConfig.get().runtime.output_dir}/rank {trainer.global_rank}", "w") as file:
            json.dump(total, file)
        trainer.strategy.barrier()
        return total

    main()
"""


def test_in_a_multirun_each_of_lightnings_ranks_has_its_own_jobs_config():
    run(LIGHTNING, "-m", "+lr=1,5", "hydra/launcher=gpudibs", "hydra.launcher.gpus=2", "hydra.sweep.dir=out")
    totals = {str(path): json.loads(path.read_text()) for path in Path().glob("out/*/rank *")}
    assert totals == {"out/0/rank 0": 2, "out/0/rank 1": 2, "out/1/rank 0": 10, "out/1/rank 1": 10}
    assert [job["status"] for job in jobs_in("app")] == ["completed"] * 2


@not_on_slurm
def test_submitits_helper_for_torch_keeps_each_task_on_a_card_of_its_job():
    def all_reduce():
        import os

        import torch

        seen = submitit.helpers.TorchDistributedEnvironment().export()
        torch.distributed.init_process_group("gloo")
        total = torch.tensor(seen.rank + 1)
        torch.distributed.all_reduce(total)
        return total.item(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["HIP_VISIBLE_DEVICES"]

    gpudibs.submit("sleep 600", host="n1", gpu_ids=[0, 1])
    executor = submitit.AutoExecutor("logs", cluster="gpudibs")
    executor.update_parameters(tasks_per_node=2, gpus_per_node=2, gpudibs_host="n1")
    # This is the mask that a job has on two AMD cards.
    executor.update_parameters(gpudibs_setup="export HIP_VISIBLE_DEVICES=0,1")
    assert executor.submit(all_reduce).results() == [(3, "2", "0"), (3, "3", "1")]
