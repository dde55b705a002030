import json
import signal

import pytest

from tests.watch.watched import HOSTILE_NAME, fetch, start_server, start_worker


def log_of_a_job(host, images, log_format):
    server = host.server("--log-format", log_format)
    start_worker(host, images, [server], HOSTILE_NAME, steps=2).succeeds()
    server.signal(signal.SIGTERM)
    return [line for line in server.succeeds().splitlines() if not line.startswith("listening on")]


def test_json_logs_are_one_object_a_line_whatever_a_job_is_called(host, images):
    entries = [json.loads(line) for line in log_of_a_job(host, images, "json")]
    assert all({"time", "level", "message"} <= set(entry) for entry in entries)
    assert any('<img src=x onerror="' in entry["message"] for entry in entries)


def test_plain_logs_spell_out_control_characters(host, images):
    lines = log_of_a_job(host, images, "plain")
    assert any(r"\x1b[2J \n\x0a} é" in line for line in lines)
    assert not any("\x1b[2J" in line for line in lines)


def test_a_config_file_gives_settings_and_flags_win(host, tmp_path):
    config = tmp_path / "server.toml"
    config.write_text('# A comment.\nmemory = "1GiB"\nmax-jobs = 5\n')
    server = start_server(host, "--config", config, "--max-jobs", 9)
    status = json.loads(fetch(server, "/status").text)
    assert (status["memory_limit_bytes"], status["job_limit"]) == (1 << 30, 9)


@pytest.mark.parametrize(("line", "phrase"), [("max-job = 5", "max-job"), (None, "server.toml")])
def test_a_misspelt_key_or_a_missing_config_file_stops_the_server(host, tmp_path, line, phrase):
    config = tmp_path / "server.toml"
    if line:
        config.write_text(line + "\n")
    host.launch_server("--config", config).fails(64, phrase)
