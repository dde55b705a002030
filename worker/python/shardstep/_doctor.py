"""The checks of `shardstep doctor` that need the workers' interpreter. It prints JSON lines."""

import dataclasses
import json
import platform
import sys
from pathlib import Path
from typing import Literal

import torch

from shardstep import _core

OLDEST_TORCH = "2.5"
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


@dataclasses.dataclass
class Finding:
    level: Literal["ok", "warning", "failure"]
    check: str
    detail: str
    remedy: str = ""


def check_package(command_version: str) -> Finding:
    detail = f"{platform.python_version()} at {sys.executable}, with Shardstep {_core.version}"
    if _core.version == command_version:
        return Finding("ok", "python", detail)
    remedy = f"This command is of release {command_version}. Install the same one for both."
    return Finding("warning", "python", detail, remedy)


def check_torch() -> Finding:
    version = torch.__version__
    if version < OLDEST_TORCH:  # A TorchVersion compares as a version, and not as text.
        remedy = f"Install torch {OLDEST_TORCH} or later."
        return Finding("failure", "torch", version, remedy)
    if not torch.distributed.is_available():
        remedy = "The backend and the adapters for frameworks need a torch that has it."
        return Finding("warning", "torch", f"{version}, without torch.distributed", remedy)
    return Finding("ok", "torch", version)


def check_cuda() -> Finding:
    if not torch.cuda.is_available():
        if not NVIDIA_DRIVER.exists():
            return Finding("ok", "cuda", "no NVIDIA driver, so workers train on the CPU")
        if torch.version.cuda is None:
            remedy = "To train on a GPU, install a torch that is built for CUDA."
        else:
            remedy = (
                "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` shows a GPU and CUDA "
                f"{torch.version.cuda} or later."
            )
        return Finding("warning", "cuda", "there is a driver, and torch sees no GPU", remedy)
    try:
        gpus = ", ".join(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count()))
    except RuntimeError as error:
        remedy = "See what `nvidia-smi` says of the driver and the GPUs."
        return Finding("failure", "cuda", f"torch cannot start CUDA: {error}", remedy)
    if reason := _core.why_no_cuda():
        remedy = "Until that is put right, keep the model on the CPU."
        return Finding("failure", "cuda", f"torch sees {gpus}, but {reason}", remedy)
    return Finding("ok", "cuda", f"{gpus}, with CUDA {torch.version.cuda}")


if __name__ == "__main__":
    for finding in (check_package(sys.argv[1]), check_torch(), check_cuda()):
        print(json.dumps(dataclasses.asdict(finding)))
