"""Multiruns as people type them."""

from pathlib import Path

from lab import gpudibs_json, jobs_in, run

APP = """
    import os, hydra

    @hydra.main(version_base=None, config_path=".", config_name="config")
    def main(config):
        if config.lr == 13:
            raise ArithmeticError("unlucky")
        if config.lr == 14:
            os.abort()
        if config.lr == 15:
            raise SystemExit(0)
        open(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir + "/seen", "w").write(os.environ["COLOUR"])
        return (config.lr - 2) ** 2

    main()
"""


def multirun(name, *overrides, code=0):
    Path("config.yaml").write_text("lr: 1\nlayers: []\ndefaults: [_self_, model/size: small]")
    Path("model/size").mkdir(parents=True)
    Path("model/size/small.yaml").write_text("width: 8")
    launcher = ["hydra/launcher=gpudibs", "+hydra.launcher.env.COLOUR=teal"]
    return run(APP, "-m", *launcher, *overrides, name=f"{name}.py", code=code)


def test_a_multirun_is_one_batch_whose_overrides_are_its_parameters():
    options = ["hydra.launcher.gpus=2", "hydra.launcher.time=1h", "hydra.launcher.snapshot=true"]
    multirun("grid", "lr=1,4", "layers=[1,2]", "+note='a, b'", "model/size=small", *options)
    assert [(len(job["gpu_indices"]), job["time_limit_seconds"]) for job in jobs_in("grid")] == [(2, 3600)] * 2
    rows = gpudibs_json("results", "--batch", "grid")["jobs"]
    others = {"layers": "[1,2]", "note": "'a, b'", "model.size": "small"}
    assert [row["params"] for row in rows] == [{"lr": "1", **others}, {"lr": "4", **others}]
    assert [row["metrics"] for row in rows] == [{"return_value": 1}, {"return_value": 4}]
    assert [path.read_text() for path in Path().glob("multirun/*/*/*/seen")] == ["teal"] * 2


def test_a_run_that_fails_is_a_failed_job_and_the_others_go_on():
    output = multirun("mixed", "lr=13,14,15,1", code=1)
    assert "ArithmeticError: unlucky" in output
    assert [job["status"] for job in jobs_in("mixed")] == ["failed", "failed", "completed", "completed"]


def test_a_refused_option_is_told_without_a_traceback():
    output = multirun("refused", "lr=1", "hydra.launcher.time=soon", code=1)
    assert "soon" in output and "Traceback" not in output, output


def test_the_optuna_sweepers_rounds_are_one_batch():
    sweeper = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=2"]
    assert "Best value" in multirun("tuned", "lr=interval(0,4)", *sweeper)
    assert len({job["params"]["lr"] for job in jobs_in("tuned") if job["status"] == "completed"}) == 4
