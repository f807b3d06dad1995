"""`submitit.AutoExecutor(folder, cluster="gpudibs")`.

`executor` submits a job of `launcher`, which starts a process of `task` for each task on its node.
"""
