"""shardstep-worker, as somebody who writes no code uses it."""

import gzip
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.idx_files import idx_bytes
from tests.processes import BIN, ROOT

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
BAD_DATA, USAGE = 65, 64
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.fixture
def train(host):
    def start(model, data, *flags, workers=2):
        launcher = (BIN / "shardstep", "run", "--servers", 2, "--workers", workers, "--")
        return host.start(*launcher, "shardstep-worker", "--model", model, "--data", data, *flags)

    return start


def figure(name, output):
    return float(re.search(rf"{name}: (\S+)", output)[1])


def digest(output):
    (only,) = set(re.findall(r"weight digest: (\w+)", output))
    return only


def test_the_demo_reaches_its_accuracy_with_equal_digests(host):
    assert FASHION_MNIST.is_dir(), "run deploy/setup.sh test"
    output = host.start(ROOT / "deploy" / "demo.sh", OMP_NUM_THREADS=None).succeeds(900)
    summary = re.search(r"\ntest accuracy: 0\.\d{4}\n(rank \d weight digest: \w+\n){2}\n", output)
    assert summary, output
    shown = output[summary.end() :]
    assert " complete" in shown
    assert re.search(r'job "demo" at step [1-9]\d*, saved .* on 2 shards\n', shown)
    assert re.search(r"\nname +shape +dtype .*\n(.* (parameter|buffer) .* 0\n)+$", shown)
    assert figure("test accuracy", output) >= 0.87
    assert digest(output)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_an_image_model_learns_and_reports(train, images, tmp_path, model):
    metrics = tmp_path / "metrics.jsonl"
    flags = ("--epochs", 4, "--batch-size", 16, "--log-every", 16, "--metrics", metrics)
    output = train(model, images, *flags).succeeds()
    assert figure("test accuracy", output) > 0.95
    assert re.search(r"step 16/64  loss \S+  \d+ samples/s  \d+:\d\d left", output)
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    expected = [(event, step) for step in (16, 32, 48, 64) for event in ("train", "test")]
    assert [(line["event"], line["step"]) for line in lines] == expected
    assert lines[-2]["loss"] < lines[0]["loss"]


def test_gzip_and_other_usual_names_give_the_same_weights(train, images, tmp_path):
    for file in images.iterdir():
        name = "emnist-" + file.name.replace("-idx", ".idx").replace("t10k", "test")
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(file.read_bytes()))
        (tmp_path / f"._{name}").write_bytes(b"from macOS")
    outputs = [train("mlp", folder, "--steps", 3).succeeds() for folder in (images, tmp_path)]
    assert digest(outputs[0]) == digest(outputs[1])
    assert figure("test loss", outputs[0]) == figure("test loss", outputs[1])


def test_gpt_learns_any_text(train, tmp_path):
    text = tmp_path / "text"
    text.write_bytes("the quick brown f\u00f6x jumps\r\n".encode("utf-16") * 400)
    flags = ("--width", 32, "--context", 16, "--batch-size", 8, "--steps", 150, "--lr", 0.01)
    assert figure("test loss", train("gpt", text, *flags).succeeds()) < 0.5


class Scripted(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.head = nn.Linear(4, outputs)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, inputs):
        if self.training:
            self.calls = self.calls + 1
        return self.head(self.second(self.first(inputs).tanh()))


@pytest.fixture
def scripted(tmp_path):
    def write(outputs, **tensors):
        torch.manual_seed(0)
        model = Scripted(outputs)
        torch.jit.script(model).save(tmp_path / "model.pt")
        save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / "data.safetensors")
        return model, tmp_path / "model.pt", tmp_path / "data.safetensors"

    return write


@pytest.mark.parametrize("classes", [True, False])
def test_a_torchscript_model_trains_as_in_pytorch(train, scripted, tmp_path, classes):
    inputs = torch.randn(32, 4, dtype=torch.float64)
    targets = (inputs[:, 0] > 0).int() if classes else inputs.sum(1)
    tensors = {"inputs": inputs, "targets": targets, "test_inputs": inputs, "test_targets": targets}
    model, *files = scripted(2 if classes else 1, **tensors)
    flags = ("--batch-size", 16, "--epochs", 10, "--optimizer", "sgd", "--lr", 0.1)
    output = train(*files, *flags, "--out", tmp_path / "out").succeeds()

    def loss():
        if classes:
            return nn.functional.cross_entropy(model(inputs.float()), targets.long())
        return nn.functional.mse_loss(model(inputs.float())[:, 0], targets.float())

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):  # A step takes all 32 examples, so their order does not matter.
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    torch.testing.assert_close(load_file(tmp_path / "out"), model.state_dict(), rtol=0, atol=1e-5)
    assert figure("test loss", output) == pytest.approx(loss().item(), abs=1e-4)


X, Y = torch.zeros(8, 4), torch.zeros(8, dtype=torch.long)


@pytest.mark.parametrize(
    ("tensors", "phrase"),
    [
        ({"x": X, "targets": Y}, 'no tensor named "inputs". It has: "targets", "x"'),
        ({"inputs": X, "targets": Y[:7]}, '[8, 4] and "targets" of shape [7]'),
        ({"inputs": X[:, :3], "targets": Y}, "shapes cannot be multiplied"),
        ({"inputs": X, "targets": Y.float()}, "Classes must be integers"),
        ({"inputs": X, "targets": torch.arange(8)}, "Target 7 is out of bounds"),
        ({"inputs": X, "targets": Y - torch.arange(8) // 7}, "Target -1 is out of bounds"),
        ({"inputs": X, "targets": Y}, "has 8 training examples, and one step takes 64"),
    ],
)
def test_tensors_that_do_not_fit_are_named(train, scripted, tensors, phrase):
    _, model, data = scripted(2, **tensors)
    train(model, data, workers=1).fails(BAD_DATA, str(data), phrase)


@pytest.mark.parametrize("which", [0, 1])
def test_a_truncated_torchscript_or_safetensors_file_is_named(train, scripted, which):
    _, *files = scripted(2, inputs=X, targets=Y)
    files[which].write_bytes(files[which].read_bytes()[:-30])
    train(*files, workers=1).fails(BAD_DATA, str(files[which]), ("whole", "cut short")[which])


@pytest.mark.parametrize(
    ("name", "damage", "phrase"),
    [
        (IMAGES, lambda old: old[:-1], "is cut short"),
        (IMAGES, lambda old: old[:9], "is cut short inside its header"),
        (IMAGES, lambda old: old + b"\0", "has more data"),
        (IMAGES, lambda old: gzip.compress(old)[:-5], "gzip stream has no end"),
        (IMAGES, lambda old: gzip.compress(old)[:-8] + bytes(8), "is damaged"),
        (IMAGES, lambda old: old[:4] + b"\xff" * 4 + old[8:], "is cut short"),
        (IMAGES, lambda _: b"<html>404</html>", "is not an IDX file"),
        (IMAGES, lambda _: idx_bytes(np.zeros(512)), "not that of images"),
        (LABELS, lambda _: idx_bytes(np.zeros(500)), "has 500 labels"),
        ("t10k-images-idx3-ubyte", lambda _: idx_bytes(np.zeros((128, 9, 9))), "[9, 9]"),
        ("t10k-labels-idx1-ubyte", lambda _: idx_bytes(np.full(128, 9)), "has the label 9"),
    ],
)
def test_a_damaged_or_mismatched_idx_file_is_named(train, images, tmp_path, name, damage, phrase):
    folder = shutil.copytree(images, tmp_path / "images")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    train("mlp", folder, workers=1).fails(BAD_DATA, str(folder / name), phrase)


def test_bad_paths_and_flags_are_named_before_training(train, images, tmp_path):
    train("cnn", tmp_path / "nowhere").fails(BAD_DATA, 'nowhere" does not exist')
    train("cnn", tmp_path).fails(BAD_DATA, "has no file named like train-images")
    train("gpt", tmp_path).fails(BAD_DATA, "it is a folder")
    train("resnet", images).fails(USAGE, '"resnet" is not mlp, cnn, gpt or a file')
    train("mlp", images, "--momentum", 0.9).fails(USAGE, "--momentum does not apply")
    train("mlp", images, "--out", tmp_path / "no" / "x", workers=1).fails(BAD_DATA, "cannot write")
