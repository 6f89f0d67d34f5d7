#!/usr/bin/env python3
"""Checks the simulator's NVML against a recording from a real GPU, through NVIDIA's own binding.

    GPUSIM_DIR=KERNEL_FOLDER check_abi.py DRIVER_ROOT RECORDING.json

The machine must have one idle GPU of the recorded model, and `nvidia-ml-py` must be installed. Every key of the
recording but the UUID is compared, errors included. Differences are printed, and make the exit status 1.
"""

import ctypes
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml


def plain(value: Any) -> Any:
    """Turns what the binding returns into the JSON types of a recording."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, ctypes.Structure):
        return {field[0]: plain(getattr(value, field[0])) for field in value._fields_}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value


def answer(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return plain(query(*arguments))
    except pynvml.NVMLError as error:
        return {"error": type(error).__name__.removeprefix("NVMLError_")}


def profile(device: Any, index: int) -> Any:
    info = pynvml.nvmlDeviceGetGpuInstanceProfileInfo(device, index)
    count = ctypes.c_uint()
    pynvml.nvmlDeviceGetGpuInstancePossiblePlacements(device, info.id, None, ctypes.byref(count))
    placements = (pynvml.c_nvmlGpuInstancePlacement_t * count.value)()
    pynvml.nvmlDeviceGetGpuInstancePossiblePlacements(device, info.id, placements, ctypes.byref(count))
    return plain(info) | {"placements": plain(list(placements))}


def device_answer(device: Any, key: str, recorded: Any) -> Any:
    if key == "GpuInstanceProfiles":
        return {index: answer(profile, device, int(index)) for index in recorded}
    query = getattr(pynvml, f"nvmlDeviceGet{key}")
    if key.startswith("NvLink"):
        return [answer(query, device, link) for link in range(len(recorded))]
    return answer(query, device)


def differences(path: str, recorded: Any, simulated: Any) -> Iterator[str]:
    if isinstance(recorded, dict) and isinstance(simulated, dict) and recorded.keys() == simulated.keys():
        for key in recorded:
            yield from differences(f"{path}.{key}", recorded[key], simulated[key])
    elif recorded != simulated:
        yield f"{path}: recorded {recorded!r}, simulated {simulated!r}"


def main(root: Path, recording_path: Path) -> int:
    recording = json.loads(recording_path.read_text())
    system = recording["system"]
    gpu = {key: value for key, value in recording["gpus"][0].items() if key != "UUID"}

    library = next(root.glob("usr/lib/*/libnvidia-ml.so.1"), None)
    if library is None:
        sys.exit(f"{root} has no libnvidia-ml.so.1")
    # The binding asks the loader for the soname, and gets the library that is already loaded under it.
    ctypes.CDLL(str(library.resolve()))
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    found = [
        *differences("count", len(recording["gpus"]), pynvml.nvmlDeviceGetCount()),
        *differences("system", system, {key: answer(getattr(pynvml, f"nvmlSystemGet{key}")) for key in system}),
        *differences("gpu", gpu, {key: device_answer(device, key, value) for key, value in gpu.items()}),
    ]
    pynvml.nvmlShutdown()

    for line in found:
        print(line)
    print(f"{gpu['Name']}: {len(system) + len(gpu)} keys compared, {len(found)} differences")
    return 1 if found else 0


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
