"""What `./dev gpu-check` has unchanged frameworks do in a share that has a view. Usage: frameworks.py NAME

Each prints the GPU's size as it sees it, takes memory until it gets its own error, lets go, and computes again.
"""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

MIB = 1 << 20
PIECE_MIB = 256
# A share that lets this much through has no limit.
MOST_MIB = 16384


def grow(allocate: Callable[[int], Any], is_refusal: Callable[[Exception], bool]) -> int:
    """Allocates until refused, frees it all, and returns the MiB that it had."""
    pieces: list[Any] = []
    try:
        while len(pieces) * PIECE_MIB < MOST_MIB:
            pieces.append(allocate(PIECE_MIB * MIB))
    except Exception as error:
        if not is_refusal(error):
            raise
        return len(pieces) * PIECE_MIB
    raise AssertionError(f"nothing refused {MOST_MIB} MiB")


def grow_pytorch() -> int:
    import torch

    got = grow(
        lambda size: torch.ones(size, dtype=torch.uint8, device="cuda"),
        lambda error: isinstance(error, torch.cuda.OutOfMemoryError),
    )
    torch.cuda.empty_cache()
    return got


def multiply_in_pytorch() -> None:
    import torch

    ones = torch.ones(512, 512, device="cuda")
    assert (ones @ ones).sum().item() == 512**3


def pytorch() -> None:
    import torch

    total = torch.cuda.get_device_properties(0).total_memory
    assert torch.cuda.mem_get_info()[1] == total
    got = grow_pytorch()
    multiply_in_pytorch()
    print(f"saw {total // MIB} MiB, was refused after {got} MiB and went on")


def cupy() -> None:
    import cupy as cp

    total = cp.cuda.Device().mem_info[1]
    got = grow(lambda size: cp.ones(size, cp.uint8), lambda error: isinstance(error, cp.cuda.memory.OutOfMemoryError))
    cp.get_default_memory_pool().free_all_blocks()
    assert cp.ones(1000).sum() == 1000
    print(f"saw {total // MIB} MiB, was refused after {got} MiB and went on")


def jax() -> None:
    import jax as jx
    import jax.numpy as jnp

    # JAX does not tell the GPU's size. By default it takes three quarters of it.
    total = jx.devices("gpu")[0].memory_stats()["bytes_limit"] * 4 / 3
    got = grow(lambda size: jnp.ones(size, jnp.uint8).block_until_ready(), lambda e: "RESOURCE_EXHAUSTED" in str(e))
    ones = jnp.ones((512, 512))
    assert (ones @ ones).sum() == 512**3
    print(f"saw {round(total / MIB)} MiB, was refused after {got} MiB and went on")


def neighbour() -> None:
    """Holds 4 GiB until it is killed."""
    import torch

    held = torch.ones(4096 * MIB, dtype=torch.uint8, device="cuda")
    print(held.device, flush=True)
    sys.stdin.read()


def two_processes() -> None:
    command = [sys.executable, __file__, "neighbour"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout is not None and other.stdout.readline()
        beside = grow_pytorch()
        other.kill()
    alone = grow_pytorch()
    multiply_in_pytorch()
    print(f"got {beside} MiB beside a process with 4096, and then {alone} MiB once that was killed")


def features() -> None:
    import torch
    import torch.distributed as dist

    source = torch.rand(1024, device="cuda")
    compiled = torch.compile(lambda values: values.sin() * 2 + 1)
    assert torch.allclose(compiled(source), source.sin() * 2 + 1)
    print("torch.compile ok")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = source * 2
    source.fill_(3)
    graph.replay()
    assert doubled.sum().item() == 6 * 1024
    print("CUDA graphs ok")

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(source)
    assert source.sum().item() == 3 * 1024
    dist.destroy_process_group()
    print("NCCL ok")


if __name__ == "__main__":
    programs = [pytorch, cupy, jax, neighbour, two_processes, features]
    {program.__name__.replace("_", "-"): program for program in programs}[sys.argv[1]]()
