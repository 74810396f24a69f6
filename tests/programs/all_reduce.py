"""Adds up one more than each rank, with nothing but the variables of `--mpi torch`."""

import torch
from torch import distributed

distributed.init_process_group("gloo")
rank: int = distributed.get_rank()
total = torch.tensor([rank + 1])
distributed.all_reduce(total)
print(f"rank {rank} of {distributed.get_world_size()}: {total.item()}")
