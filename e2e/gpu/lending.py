"""Training runs for the checks of lending. Usage: lending.py pytorch|jax GB ROUNDS on-demand|at-once|baseline

Each round trains a little, changes all the memory that the run holds, and prints a digest of both. On demand, every
round but the first waits for /tmp/work. A baseline runs at once. When its input has ended, it times the driver's bare
restore of itself.
"""

import ctypes
import hashlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

DEMAND = "/tmp/work"
# A block has 1 GB.
BLOCK_WORDS = 250_000_000
STEPS = 20
BARE_SAMPLES = 3


class Run(NamedTuple):
    touches: list[Callable[[], Any]]
    """Little pieces of work that need the GPU, each by another path to the driver. The rounds begin with them in turn."""
    train: Callable[[], bytes]


def pytorch(gigabytes: int) -> Run:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.manual_seed(14)
    layers = [torch.nn.Linear(1024, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 1024)]
    model = torch.nn.Sequential(*layers).cuda()
    blocks = [torch.randint(1 << 30, (BLOCK_WORDS,), dtype=torch.int32, device="cuda") for _ in range(gigabytes)]

    def train() -> bytes:
        for _ in range(STEPS):
            batch = torch.randn(256, 1024, device="cuda")
            model.zero_grad()
            (model(batch) - batch).square().mean().backward()
            with torch.no_grad():
                for weights in model.parameters():
                    weights -= 0.1 * weights.grad
        sums = [block.mul_(3).add_(1).sum(dtype=torch.int32) for block in blocks]
        return b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in [*model.parameters(), *sums])

    square = torch.ones(64, 64, device="cuda")
    return Run([torch.cuda.synchronize, lambda: (square @ square).cpu(), lambda: (square + 1).cpu()], train)


def jax_run(gigabytes: int) -> Run:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # Otherwise two runs may choose different kernels.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax
    import jax.numpy as jnp
    import numpy

    assert jax.default_backend() == "gpu"
    random = numpy.random.default_rng(14)
    weights = jnp.asarray(random.normal(size=(512, 512)).astype("float32"))
    blocks = [jnp.arange(start, start + BLOCK_WORDS, dtype="int32") for start in range(gigabytes)]
    step = jax.jit(lambda old, batch: old - 0.1 * jax.grad(lambda new: ((batch @ new - batch) ** 2).mean())(old))
    stir = jax.jit(lambda block: block * 3 + 1, donate_argnums=0)

    def train() -> bytes:
        nonlocal weights, blocks
        for _ in range(STEPS):
            weights = step(weights, random.normal(size=(64, 512)).astype("float32"))
        blocks = [stir(block) for block in blocks]
        return b"".join(numpy.asarray(array).tobytes() for array in [weights, *(block.sum() for block in blocks)])

    ones = numpy.ones((64, 512), "float32")
    on_gpu = jax.device_put(ones)
    return Run(
        [lambda: jax.device_put(ones).block_until_ready(), lambda: step(weights, on_gpu).block_until_ready()], train
    )


def time_bare_restore(pid: int) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuInit(0) == 0
    calls = ["Lock", "Checkpoint", "Restore", "Unlock"]
    seconds: dict[str, list[float]] = {call: [] for call in calls}
    for call in calls * BARE_SAMPLES:
        start = time.monotonic()
        assert getattr(driver, f"cuCheckpointProcess{call}")(pid, (ctypes.c_uint64 * 8)()) == 0
        seconds[call].append(time.monotonic() - start)
    median = {call: statistics.median(samples) for call, samples in seconds.items()}
    print(f"bare suspend {median['Checkpoint']:.2f} s, bare restore {median['Restore']:.2f} s")


def main(framework: str, gigabytes: int, rounds: int, mode: str) -> None:
    run = {"pytorch": pytorch, "jax": jax_run}[framework](gigabytes)
    # The first time, each also loads or compiles its kernels.
    for touch in run.touches:
        touch()
    for number in range(1, rounds + 1):
        if mode == "on-demand" and number > 1:
            while not os.path.exists(DEMAND):
                time.sleep(0.01)
            os.remove(DEMAND)
        start = time.monotonic()
        run.touches[(number - 1) % len(run.touches)]()
        waited = time.monotonic() - start
        print(f"round {number} gave {hashlib.sha256(run.train()).hexdigest()[:16]} and waited {waited:.2f} s")
    if mode == "baseline":
        sys.stdin.read()
        subprocess.run([sys.executable, __file__, str(os.getpid())], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        time_bare_restore(int(sys.argv[1]))
    else:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
