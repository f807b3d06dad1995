"""`python app.py --multirun hydra/launcher=gpudibs`. Hydra finds it through `hydra_plugins.gpudibs_launcher`."""
