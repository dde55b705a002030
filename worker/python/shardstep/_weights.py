"""Reads a job's weights from its servers, without becoming one of its workers."""

import importlib.util
import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from . import _core
from ._buffers import plain_name
from ._errors import MismatchError, UnavailableError, type_for
from ._options import make_options

_PROGRAM = "shardstep-ckpt"


def _find_program() -> Path:
    """A wheel has it in a package of its own, and a build folder in its bin/."""
    places = [Path(_core.__file__).parents[2] / "bin"]
    if (package := importlib.util.find_spec("shardstep_programs")) and package.origin:
        places.insert(0, Path(package.origin).parent / "bin")
    for place in places:
        if (place / _PROGRAM).exists():
            return place / _PROGRAM
    raise UnavailableError(f"{_PROGRAM} is not in {places[0]}. Install Shardstep again.")


def load_weights(
    model: nn.Module,
    *,
    job: str | None = None,
    name: str = "",
    servers: str | Sequence[str] | None = None,
    ema: bool = False,
    step: int | None = None,
    token_file: str | os.PathLike[str] | None = None,
    key_file: str | os.PathLike[str] | None = None,
) -> int:
    """Loads a job's newest checkpoint from its servers into ``model``.

    The job may be running, and does not notice: this process does not become one of its workers.
    Tables and remote modules are not loaded. What the job keeps off the servers, such as parameters
    under ``local_frozen``, stays as the model has it. The weights pass through a temporary file.

    Args:
        model: A model with the names and shapes of the job's.
        job: The job's name, as for a ``DistributedOptimizer``.
        name: The ``name`` of the job's optimizer, if it has one.
        servers: The servers' addresses, as for a ``DistributedOptimizer``.
        ema: Loads the moving average in place of the weights.
        step: Loads the checkpoint of this step, if it is still kept.
        token_file: A file with the cluster's token.
        key_file: A file with a client's key.

    Returns:
        The step of the checkpoint.

    Raises:
        MismatchError: The model does not fit the checkpoint. It is left as it was.
    """
    from safetensors.torch import load_file  # Nothing else in the package needs it.

    options = make_options(locals())
    full_name = _core.job_and_timeout(options)[0]
    flags = {
        "job": full_name,
        "servers": servers if isinstance(servers, str | None) else ",".join(servers),
        "step": step,
        "token-file": token_file,
        "key-file": key_file,
    }
    with tempfile.TemporaryDirectory(prefix="shardstep-") as folder:
        file = Path(folder) / "weights.safetensors"
        command = [str(_find_program()), "export", "--json", f"--out={file}"]
        command += [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        result = subprocess.run(
            command + ["--ema"] * ema, capture_output=True, text=True, errors="replace"
        )
        if result.returncode != 0:
            text = result.stderr.strip().removeprefix(f"{_PROGRAM}: ").removeprefix("error: ")
            raise type_for(result.returncode)(text)
        report = json.loads(result.stdout)
        _copy_into(model, load_file(file), set(report["left_out"]), full_name)
    return int(report["step"])


def _copy_into(
    model: nn.Module, stored: dict[str, torch.Tensor], left_out: set[str], job: str
) -> None:
    """Changes nothing unless all fits."""
    own = {plain_name(name): (name, value) for name, value in model.state_dict().items()}
    parameters = {plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    for name in sorted(stored.keys() | parameters - left_out):
        shapes = [
            f"of shape {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else "missing"
            for tensor in (stored.get(name), own.get(name, (name, None))[1])
        ]
        if shapes[0] != shapes[1]:
            raise MismatchError(
                f'"{name}" is {shapes[0]} in job "{job}" and {shapes[1]} in the model.'
            )
    model.load_state_dict({own[name][0]: value for name, value in stored.items()}, strict=False)
