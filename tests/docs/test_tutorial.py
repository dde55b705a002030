"""The tutorial's stages, with the page's own script and commands, on free ports."""

import os
import re
import shlex
import shutil
import signal

import pytest

from tests.docs.pages import blocks_of, missing_lines, start, usage_of
from tests.processes import ROOT, Host, wait_until

BLOCKS = blocks_of(ROOT / "docs" / "tutorial.md")
COMMANDS = [words for block in BLOCKS for words in block.commands]
SCRIPT = next(block for block in BLOCKS if block.file_name)
DIGEST = r"digest (\w+)\n"


def commands_with(text):
    """The page's commands that have this text. They pause less than a reader needs them to."""
    lines = [line for line in map(shlex.join, COMMANDS) if text in line]
    assert lines, f"the tutorial has no command with {text!r}"
    return [shlex.split(re.sub(r"--pause \S+", "--pause 0.02", line)) for line in lines]


def assert_shown(text, output):
    """The output has the lines of the one block of the page that has this text."""
    (shown,) = (block.text for block in BLOCKS if block.language == "text" and text in block.text)
    assert not missing_lines(shown, output), output


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The digest of the tutorial's first run."""
    folder = tmp_path_factory.mktemp("undisturbed")
    (folder / SCRIPT.file_name).write_text(SCRIPT.text)
    with pytest.MonkeyPatch.context() as patch, Host(folder) as host:
        patch.chdir(folder)
        run = start(host, usage_of(SCRIPT)[0])
        run.succeeds()
        return run.expect(DIGEST)[1]


@pytest.fixture(autouse=True)
def in_the_scripts_folder(tmp_path, monkeypatch):
    (tmp_path / SCRIPT.file_name).write_text(SCRIPT.text)
    monkeypatch.chdir(tmp_path)


def test_a_stopped_job_resumes_to_the_same_digest(host, tmp_path, undisturbed):
    (command,) = commands_with("--data-dir runs")
    first = start(host, command)
    first.expect("step 100: loss")
    first.signal(signal.SIGINT)
    first.fails(128 + signal.SIGINT)
    assert_shown("is durable", first.output)

    second = start(host, command[: command.index("--pause")])
    assert_shown("resumes from", second.succeeds())
    assert second.expect(DIGEST)[1] == undisturbed

    start(host, *commands_with("shardstep-ckpt export")).succeeds()
    assert (tmp_path / "circle.safetensors").exists()


def test_a_killed_worker_changes_no_bit(host, undisturbed):
    run = start(host, *commands_with("--slots"))
    victim = int(run.expect(r"\[worker 1\] process (\d+)")[1])
    run.expect("step 100: loss")
    os.kill(victim, signal.SIGKILL)

    assert "worker 1 was killed by signal 9" in run.succeeds()
    assert run.expect(DIGEST)[1] == undisturbed


def test_a_killed_and_deleted_server_changes_no_bit(host, undisturbed):
    servers = {}
    for _, _, address, *flags in commands_with("shardstep-server --listen 127.0.0.1"):
        servers[address] = start(host, ["shardstep-server", "--listen", "127.0.0.1:0", *flags])
    exports = commands_with("export SHARDSTEP_SERVERS=127") + commands_with("export SHARDSTEP_JOB")
    variables = dict(word.split("=") for words in exports for word in words[1:])
    variables["SHARDSTEP_SERVERS"] = ",".join(
        servers[address].expect(r"listening on (\S+)\n")[1]
        for address in variables["SHARDSTEP_SERVERS"].split(",")
    )
    first, *others = servers.values()

    def status():
        """The workers stand still meanwhile, so that the job cannot end first."""
        for worker in workers:
            worker.signal(signal.SIGSTOP)
        command = start(host, ["shardstep", "status"], **variables)
        command.wait()
        for worker in workers:
            worker.signal(signal.SIGCONT)
        return command.output

    workers = [start(host, words, **variables) for words in commands_with("--pause 0.2")]
    assert (len(others), len(workers)) == (2, 2)
    for worker in workers:
        worker.expect("starts at step")
    wait_until(lambda: any("step 100: loss" in each.output for each in workers), "step 100")
    assert_shown("coordinates; serves 0; backs up 2", status())

    first.kill()
    ((*_, folder),) = commands_with("rm -r")
    shutil.rmtree(folder)

    wait_until(lambda: any("has its 2 copies" in each.output for each in others), "the rebuild")
    assert any("from memory" in each.output for each in others)
    assert_shown("without:", status())
    for worker in workers:
        worker.succeeds()
        assert worker.expect(DIGEST)[1] == undisturbed
