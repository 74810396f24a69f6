"""Runs apps in a job of two nodes, on which Parsl starts its workers with srun."""

import parsl
from parsl.config import Config
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def meet():
    """Waits until an app runs on each node, and returns this one's node."""
    import os
    import time
    from pathlib import Path

    node = os.environ["SLURMD_NODENAME"]
    Path(f"at-{node}").touch()
    while len(list(Path().glob("at-*"))) < 2:
        time.sleep(0.05)
    return node


def main():
    provider = SlurmProvider(nodes_per_block=2, launcher=SrunLauncher(), walltime="00:10:00")
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    with parsl.load(Config(executors=[executor], strategy="none")):
        print(sorted(app.result() for app in [meet(), meet()]))
        print([status.state.name for status in provider.status(list(provider.resources))])


if __name__ == "__main__":
    main()
