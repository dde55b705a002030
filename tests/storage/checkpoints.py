"""Makes checkpoints without a server, and runs shardstep-ckpt on them."""

import json
import subprocess
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.processes import BIN, PATIENCE

TOOL = BIN / "shardstep-ckpt"
DRIVER = BIN / "checkpoint-driver"
_DTYPES = {torch.float32: "Float32", torch.bfloat16: "BFloat16", torch.int64: "Int64"}


def run(*arguments, code=0):
    """What the tool prints, once it has exited with `code`."""
    done = subprocess.run([TOOL, *map(str, arguments)], capture_output=True, timeout=PATIENCE)
    assert done.returncode == code, done
    return done


def text(*arguments, code=0):
    done = run(*arguments, code=code)
    return (done.stdout + done.stderr).decode()


def report(*arguments, code=0):
    return json.loads(run(*arguments, "--json", code=code).stdout)


def parts(parent):
    return sorted(Path(parent).glob("server-*/jobs/*/*.sst"))


class Job:
    """An Adam job, described tensor by tensor."""

    def __init__(self, name="job"):
        self.name = name
        self.specs, self.steps, self.masks, self.arrays = [], [], [], {}

    def add(self, name, values, *state, dtype=None, **spec):
        """`values` are as the servers hold them, and `dtype` is the model's."""
        if spec.get("kind") != "Local":
            for array, each in enumerate([values, *state], start=-1):
                self.arrays[f"{len(self.specs)}.{array}"] = each.detach().clone()
        spec |= {"shape": list(values.shape), "dtype": _DTYPES[dtype or values.dtype]}
        return self._append(name, spec, len(state))

    def add_rows(self, name, ids, weights, *state, **spec):
        """A table, or a sparse tensor if `ids` is None."""
        if ids is None:
            ids, spec = (
                torch.arange(len(weights)),
                spec | {"kind": "Sparse", "shape": weights.shape},
            )
        self.arrays[f"{len(self.specs)}.ids"] = ids.clone()
        self.arrays[f"{len(self.specs)}.rows"] = torch.cat([weights, *state], dim=1).detach()
        return self._append(name, {"kind": "Table", "shape": weights.shape[1:]} | spec, len(state))

    def _append(self, name, spec, state_arrays):
        self.specs.append({"name": name} | spec)
        self.steps.append(7 if state_arrays else 0)
        self.masks.append(2**state_arrays - 1)
        return self

    def command(self, scratch, parent, *, shards=3, step=10, count=1):
        """The driver's command line. Its inputs are written to `scratch`."""
        job = {"name": self.name, "tensors": self.specs, "optimizer": "Adam", "world_size": 2}
        header = {"format": 1, "serial": step, "step": step, "shards": shards, "job": job}
        header |= {"job_id": 1, "time_ms": 1_700_000_000_000, "state_bytes": []}
        header["index"] = {"steps": self.steps, "arrays": self.masks}
        header["progress"] = {"steps": step, "groups": [{"lr": 0.125}]}
        inputs = Path(scratch, "header.json"), Path(scratch, "arrays.safetensors")
        inputs[0].write_text(json.dumps(header))
        save_file(self.arrays, inputs[1])
        return [DRIVER, *inputs, parent, str(count)]

    def save(self, parent, **keywords):
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(self.command(scratch, parent, **keywords), check=True, timeout=PATIENCE)
        return parent
