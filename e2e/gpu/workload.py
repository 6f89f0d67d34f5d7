"""The programs that `./dev gpu-check` runs in pods on a real GPU. Usage: workload.py NAME [NUMBER]

The CUDA kernel is PTX that the driver compiles, so it needs nothing but the files that the CDI spec gives.
"""

import ctypes
import os
import sys
import time
from typing import Any

MIB = 1 << 20
# Each of 32 threads adds 1 to its own counter, after a chain of dependent multiplications of the given length.
PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry count(.param .u64 counters, .param .u32 length) {
    .reg .pred p; .reg .u32 t, n, x, c; .reg .u64 a, o;
    ld.param.u64 a, [counters]; ld.param.u32 n, [length]; mov.u32 t, %tid.x; mov.u32 x, t;
again:
    mad.lo.u32 x, x, x, n; sub.u32 n, n, 1; setp.ne.u32 p, n, 0; @p bra again;
    cvta.to.global.u64 a, a; mul.wide.u32 o, t, 4; add.u64 a, a, o;
    ld.global.u32 c, [a]; add.u32 c, c, 1; st.global.u32 [a], c; st.global.u32 [a+128], x;
    ret;
}
"""
SMALL_KERNEL = 100_000


class Gpu:
    """A context on the container's only GPU."""

    def __init__(self) -> None:
        self.driver = ctypes.CDLL("libcuda.so.1")
        context, module, self.kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        self.counters, self.launched = ctypes.c_uint64(), 0
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuModuleLoadData", ctypes.byref(module), PTX)
        self.call("cuModuleGetFunction", ctypes.byref(self.kernel), module, b"count")
        self.call("cuMemAlloc_v2", ctypes.byref(self.counters), ctypes.c_size_t(256))
        self.call("cuMemsetD8_v2", self.counters, 0, ctypes.c_size_t(256))

    def call(self, name: str, *arguments: Any) -> None:
        if error := getattr(self.driver, name)(*arguments):
            raise RuntimeError(f"{name} gave error {error}")

    def take(self, most_mib: int, step_mib: int) -> int:
        """Allocates until refused, and returns the MiB that it got."""
        got = 0
        while got < most_mib and not self.driver.cuMemAlloc_v2(
            ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(step_mib * MIB)
        ):
            got += step_mib
        return got

    def run_until(self, end: float) -> int:
        """Launches small kernels one after another, checks their result, and returns how many ran."""
        length, before = ctypes.c_uint32(SMALL_KERNEL), self.launched
        arguments = (ctypes.c_void_p * 2)(ctypes.addressof(self.counters), ctypes.addressof(length))
        while time.time() < end:
            self.call("cuLaunchKernel", self.kernel, 1, 1, 1, 32, 1, 1, 0, None, arguments, None)
            self.call("cuCtxSynchronize")
            self.launched += 1
        counters = (ctypes.c_uint32 * 32)()
        self.call("cuMemcpyDtoH_v2", counters, self.counters, ctypes.c_size_t(128))
        assert set(counters) == {self.launched}, "the kernels' result is wrong"
        return self.launched - before


def frameworks() -> None:
    import torch
    import triton
    import triton.language as tl

    assert Gpu().run_until(time.time() + 0.1) > 0
    print("CUDA kernel ok")
    a, b = torch.rand(512, 512), torch.rand(512, 512)
    assert torch.allclose((a.cuda() @ b.cuda()).cpu(), a @ b, rtol=1e-3)
    print("PyTorch ok")

    globals()["tl"] = tl  # Triton looks a kernel's names up in its module.

    def double(source: "Any", target: "Any") -> None:  # Triton would evaluate unquoted annotations.
        offsets = tl.arange(0, 512)
        tl.store(target + offsets, 2 * tl.load(source + offsets))

    source, target = a[0].cuda(), torch.empty(512, device="cuda")
    triton.jit(double)[(1,)](source, target)
    assert torch.equal(target, 2 * source)
    print("Triton ok")


def fill(most_mib: int) -> None:
    """Takes all the memory that it is allowed, and computes until told to stop."""
    gpu = Gpu()
    print(f"got {gpu.take(most_mib, 2)} MiB")
    while not os.path.exists("/tmp/stop"):
        gpu.run_until(time.time() + 0.2)
    print(f"finished {gpu.launched} kernels correctly")


def hold(mib: int) -> None:
    """Takes memory, and then does nothing."""
    gpu = Gpu()
    print(f"got {gpu.take(mib, mib)} MiB")
    time.sleep(86400)


def overrun(mib: int) -> None:
    """Leaves MPS, takes too much, and reports for how long it has had it."""
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = "/tmp/elsewhere"
    gpu = Gpu()
    start = time.time()
    got = gpu.take(mib, mib)
    while True:
        print(f"held {got} MiB for {time.time() - start:.2f}")
        gpu.run_until(time.time() + 0.02)


def small_kernels(start: int) -> None:
    gpu = Gpu()
    assert time.time() < start, "the pod started too late"
    gpu.run_until(start)
    count = gpu.run_until(start + 3)
    gpu.run_until(start + 4)
    print(f"ran {count}")


if __name__ == "__main__":
    if sys.argv[1] == "frameworks":
        frameworks()
    else:
        {"fill": fill, "hold": hold, "overrun": overrun, "small-kernels": small_kernels}[sys.argv[1]](int(sys.argv[2]))
