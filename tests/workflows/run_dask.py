"""Computes on two workers that dask-jobqueue starts with sbatch and ends with scancel."""

import os

from dask_jobqueue import SLURMCluster
from distributed import Client


def main():
    with (
        SLURMCluster(
            cores=1,
            memory="500MB",
            walltime="00:10:00",
            nanny=False,
            log_directory="logs",
            scheduler_options={"host": "127.0.0.1", "dashboard_address": None},
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        print(sorted(client.run(os.getenv, "SLURM_JOB_ID").values()))
        print(sum(client.gather(client.map(abs, range(-10, 0)))))


if __name__ == "__main__":
    main()
