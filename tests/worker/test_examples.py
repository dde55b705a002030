"""The programs in examples/, run as their first lines say."""

import re
import sys

import tokenizers
import transformers

from tests.processes import BIN, ROOT


def run(host, *command, options=(), workers=2):
    launcher = (BIN / "shardstep", "run", "--servers", 1, "--workers", workers, *options, "--")
    output = host.start(*launcher, *command).succeeds(600)
    first, second = re.findall(r"weight digest: (\w+)", output)
    assert first == second
    return output


def run_and_resume(host, folder, step, *command):
    """Runs it, and again from its checkpoint of `step`, which must end with the same weights."""
    options = ("--data-dir", folder, "--job", "example", "--checkpoint-every", step)
    whole = run(host, *command, options=options)
    for path in folder.glob("*/jobs/*/*"):
        if f"-step-{step}." not in path.name:
            path.unlink()
    resumed = run(host, *command, options=options)
    assert f"resumes from the checkpoint of step {step}." in resumed
    assert re.search(r"weight digest: \w+", whole)[0] in resumed
    return whole


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\d[\d.]*)", output)]


def test_local_steps_fit(host):
    output = run(
        host, sys.executable, ROOT / "examples/local_steps.py", options=("--mode", "local")
    )
    assert losses(output)[-1] < 0.05


def test_the_cpp_regression_fits(host):
    assert losses(run(host, BIN / "example-regression"))[-1] < 0.02


def test_the_split_rnn_learns_with_two_callers(host):
    command = (sys.executable, ROOT / "examples" / "remote_rnn.py", "--steps", 50)
    assert losses(run(host, *command, workers=4))[-1] < 0.05


def test_the_image_classifier_learns(host, tmp_path):
    script = ROOT / "examples" / "classify_images.py"
    output = run_and_resume(host, tmp_path, 450, sys.executable, script, "--epochs", 1)
    assert float(re.search(r"test accuracy (\S+)", output)[1]) > 0.85


def test_a_language_model_is_fine_tuned_and_saved(host, tmp_path):
    """On a model made here, so that the test needs no network."""
    (tmp_path / "text").write_text("one two three four " * 100)
    words = {word: number for number, word in enumerate(["?", "one", "two", "three", "four"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"vocab_size": 5, "n_embd": 32, "n_layer": 1, "n_head": 2}
    transformers.set_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    flags = ("--model", tmp_path, "--text", tmp_path / "text", "--out", tmp_path / "out")
    script = ROOT / "examples" / "finetune_lm.py"
    command = (sys.executable, script, *flags, "--lr", 0.01)
    first, *_, last = losses(run_and_resume(host, tmp_path / "data", 12, *command))
    assert last < first / 2
    assert (tmp_path / "out" / "model.safetensors").is_file()
