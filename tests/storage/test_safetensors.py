"""import and export, against the safetensors package."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from tests.storage.checkpoints import Job, parts, report, run, text


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert bits(found[name]) == bits(tensor), name


def exported(parent, *flags):
    run("export", parent, "--out", parent / "out.safetensors", *flags)
    return load_file(parent / "out.safetensors")


@pytest.fixture
def file(tmp_path):
    save_file({"w": torch.arange(6.0)}, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


@pytest.mark.parametrize("shards", [1, 3])
def test_every_dtype_comes_back_exactly(tmp_path, shards):
    names = ["float32", "float16", "bfloat16", "float64", "complex64"]
    names += ["int64", "int32", "int16", "int8", "uint8"]
    noise = torch.randint(256, (1_100_000 * 8,), dtype=torch.uint8)  # NaNs of every kind too.
    tensors = {name: noise.view(getattr(torch, name))[:1_100_000].clone() for name in names}
    tensors |= {
        "bool": torch.tensor([[True, False, True]]),
        "scalar": torch.tensor(-0.0),
        "empty": torch.zeros(0, 4, dtype=torch.float16),
        "重み/é 🙂": torch.ones(2, 1, 3),
    }
    source, parent = tmp_path / "in.safetensors", tmp_path / "run"
    save_file(tensors, source, metadata={"note": "any"})

    imported = report("import", parent, "--job", "j", "--from", source, "--shards", shards)
    assert (imported["step"], imported["tensors"], len(parts(parent))) == (0, 14, shards)
    assert_same_bits(exported(parent), tensors)
    assert report("diff", parent, source)["compared"] == 14


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8, dtype=torch.bfloat16)
        self.head = nn.Linear(8, 50, bias=False, dtype=torch.bfloat16)
        self.head.weight = self.embed.weight
        self.sparse = nn.Embedding(30, 4, sparse=True)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("cache", torch.ones(3), persistent=False)


def test_a_plain_model_loads_an_export_strictly(tmp_path):
    master, sparse = torch.randn(50, 8), torch.randn(30, 4)
    job = Job().add("embed.weight", master, dtype=torch.bfloat16, aliases=["head.weight"])
    job.add_rows("sparse.weight", None, sparse, torch.rand(30, 4), row_optimizer="Adagrad")
    job.add("count", torch.tensor(2**62 + 1), kind="Buffer")
    job.add("cache", torch.zeros(3), kind="Buffer", transient=True).save(tmp_path)

    model, tensors = Model(), exported(tmp_path)
    model.load_state_dict(tensors, strict=True)
    assert_same_bits(tensors, model.state_dict())
    assert torch.equal(model.head.weight, master.bfloat16())
    assert torch.equal(model.sparse.weight, sparse)
    assert model.count == 2**62 + 1

    save_model(model, tmp_path / "model.safetensors")  # It keeps one name of a tied tensor.
    assert report("diff", tmp_path, tmp_path / "model.safetensors")["compared"] == 3


def test_tables_and_optimizer_state_are_exported(tmp_path):
    w, m, v = torch.randn(3, 400, 900)
    ids = torch.cat([torch.tensor([-(2**63), -5]), torch.arange(20_000) * 2**40])
    rows, row_m, row_v = torch.randn(3, len(ids), 4)
    job = Job().add("w", w, m, v).add("frozen", torch.ones(2), kind="Frozen")
    job.add_rows("adam", ids, rows, row_m, row_v, row_optimizer="SparseAdam")
    job.add_rows("rowwise", ids[:3], rows[:3], row_v[:3, :1], row_optimizer="RowwiseAdagrad")
    job.add_rows("unused", ids[:0], rows[:0]).save(tmp_path)

    weights = {"w": w, "frozen": torch.ones(2)}
    for name, count in ("adam", len(ids)), ("rowwise", 3), ("unused", 0):
        weights |= {f"{name}.ids": ids[:count], f"{name}.weight": rows[:count]}
    assert_same_bits(exported(tmp_path), weights)

    state = {"w.exp_avg": m, "w.exp_avg_sq": v, "adam.exp_avg": row_m, "adam.exp_avg_sq": row_v}
    state |= {"rowwise.sum": row_v[:3, 0].clone(memory_format=torch.contiguous_format)}
    state |= {f"{name}.step": torch.tensor(7) for name in ("w", "adam", "rowwise")}
    everything = weights | {f"optimizer.{name}": each for name, each in state.items()}
    assert_same_bits(exported(tmp_path, "--optimizer"), everything)
    run("reshard", tmp_path, "--shards", 2)
    assert_same_bits(exported(tmp_path, "--optimizer"), everything)


def test_export_warns_of_tensors_that_stay_on_the_workers(tmp_path):
    Job().add("w", torch.ones(2)).add("base", torch.ones(2), kind="Local").save(tmp_path)
    assert "strict=False: [base]" in text("export", tmp_path, "--out", tmp_path / "out")
    assert load_file(tmp_path / "out").keys() == {"w"}


def test_a_failed_export_keeps_the_old_file(tmp_path, file):
    parent = Job().add("w", torch.full((9000,), 3.0)).save(tmp_path / "run", shards=1)
    damaged = bytearray(parts(parent)[0].read_bytes())
    damaged[20_000] ^= 1
    parts(parent)[0].write_bytes(damaged)
    before = file.read_bytes()
    assert 'damaged in tensor "w"' in text("export", parent, "--out", file, code=65)
    assert file.read_bytes() == before
    assert sorted(tmp_path.iterdir()) == [file, parent]
    assert "it is a folder" in text("export", parent, "--out", parent, code=65)


def test_import_does_not_overwrite_a_job(tmp_path, file):
    parent = Job().add("w", torch.ones(2)).save(tmp_path / "run")
    before = parts(parent)
    command = "import", parent, "--job", "job", "--from", file
    assert 'already has a job "job"' in text(*command, "--shards", 1, code=64)
    assert parts(parent) == before


def test_import_takes_data_folders_in_shard_order(tmp_path, file):
    a, b = tmp_path / "a", tmp_path / "b"
    assert "given twice" in text("import", a, f"{a}/", "--job", "j", "--from", file, code=64)
    assert "--shards is 3" in text("import", a, b, "--job=j", "--from", file, "--shards=3", code=64)
    run("import", b, a, "--job", "j", "--from", file)
    assert next(a.glob("jobs/*/*.sst")).name == "00000001-step-0.shard-1-of-2.sst"
    run("diff", a, b, "--against", file)


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is cut short"),
        (lambda file: torch.save({"w": torch.ones(2)}, file), "as torch.save writes"),
        (lambda file: save_file({}, file), "holds no tensors"),
        (lambda file: save_file({"u": torch.ones(2, dtype=torch.uint16)}, file), 'dtype "U16"'),
        (lambda file: file.unlink(), "No such file"),
    ],
)
def test_a_bad_file_makes_no_job(tmp_path, file, spoil, phrase):
    spoil(file)
    assert phrase in text("import", tmp_path / "run", "--job", "j", "--from", file, code=65)
    assert not (tmp_path / "run").exists()


def test_names_become_neither_paths_nor_control_codes(tmp_path, file):
    name = "../../x\x1b[2J\x9b\n"
    parent = tmp_path / "a" / "b" / "run"
    save_file({name: torch.ones(2)}, tmp_path / "odd")
    printed = [text("import", parent, "--job", name, "--from", tmp_path / "odd")]
    for flags in [], ["--json"]:
        printed += [text(command, parent, *flags) for command in ("list", "show", "verify")]
        printed.append(text("show", parent, "--tensor", name, *flags))
        printed.append(text("diff", parent, file, *flags, code=1))
        printed.append(text("export", parent, "--out", tmp_path / "odd", *flags))
        printed.append(text("reshard", parent, "--shards", 2 + len(flags), *flags))
    printed.append(text("show", parent, "--job", "other", code=65))
    assert all("../../x" in each and not re.search("[\x1b\x9b]", each) for each in printed)
    assert report("show", parent)["tensors"][0]["name"] == name
    assert load_file(tmp_path / "odd").keys() == {name}
    assert not [path for path in tmp_path.rglob("*") if "\x1b" in path.name]
