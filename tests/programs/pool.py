"""Squares some numbers in the workers that mpi4py spawns, and says how many workers it has had."""

from mpi4py.futures import MPIPoolExecutor


def square(number: int) -> int:
    return number * number


if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print(sum(pool.map(square, range(10))), pool.num_workers)
