"""A HyperQueue server and worker in this process. Each line of input, `COPIES TEXT`, is submitted."""

import os
import sys

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig


def main(slots: int) -> None:
    with LocalCluster(os.getcwd(), WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        for line in sys.stdin:
            copies, text = line.split(" ", 1)
            job = Job()
            for _ in range(int(copies)):
                job.program(["bash", "-c", text])
            client.submit(job)
            print("submitted", flush=True)


main(int(sys.argv[1]))
