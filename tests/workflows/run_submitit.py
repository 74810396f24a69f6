"""Runs an array, a job with tasks on two nodes, and a job that checkpoints and requeues itself."""

import os
import subprocess
import time
from pathlib import Path

import submitit


class Training(submitit.helpers.Checkpointable):
    """Ends only in an attempt that was resumed from a checkpoint."""

    def __init__(self):
        self.attempts = 0

    def __call__(self):
        self.attempts += 1
        Path("training").touch()
        while self.attempts == 1:
            time.sleep(0.05)
        return self.attempts, os.environ["SLURM_RESTART_COUNT"]


def place():
    job = submitit.JobEnvironment()
    return job.global_rank, job.num_tasks, job.hostnames[job.node]


def main():
    executor = submitit.AutoExecutor(folder="logs")
    executor.update_parameters(timeout_min=10)
    print(executor.cluster)
    training = executor.submit(Training())
    members = executor.map_array(pow, [2, 3], [3, 2])
    executor.update_parameters(nodes=2, tasks_per_node=1)
    parallel = executor.submit(place)

    while not Path("training").exists():
        time.sleep(0.05)
    subprocess.run(["scancel", "--signal", "USR2", training.job_id], check=True)
    print([member.result() for member in members])
    print(parallel.results())
    print(training.result())
    while training.get_info(mode="force").get("State") != "COMPLETED":
        time.sleep(0.2)


if __name__ == "__main__":
    main()
