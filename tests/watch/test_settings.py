import json
import signal

import pytest

from tests.processes import BIN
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


def write_config(tmp_path, text):
    (tmp_path / "server.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / "server.toml"


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ('memory = "1.5GiB"\nmax_jobs = 10_000\nlog-level = "INFO"', None),
        ("\ufeffmemory = 1_610_612_736 # é\r\n'max-jobs' = 0x2710\r\ninsecure = true", None),
        ('memory = """\n1.5 gib"""\nmax-jobs = "10_000"\nthreads = [\n  1,\n]', None),
        ("[DEFAULT]\nmemory = 1.610612736e9\nmax-jobs = +10000", None),
        ("memory = '1536M'\nmax_jobs = 10000\nmax-jobs = 1", "twice"),
        ("; INI\nmemory = 1.5GiB\nmax-jobs=10_000\ninsecure\nlog-format = plain", "line 1"),
        ("max-jobs = 10000\nmemory = 1536MiB\nmax-jobs = 1", "line 2"),
    ],
)
def test_a_config_file_as_people_write_it(host, tmp_path, text, warning):
    server = start_server(host, "--config", write_config(tmp_path, text))
    status = json.loads(fetch(server, "/status").text)
    assert (status["memory_limit_bytes"], status["job_limit"]) == (3 << 29, 10_000)
    assert warning in server.output if warning else "warning" not in server.output


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ('"a#b, c" # d', "a#b, c"),
        (r'"caf\u00e9"', "café"),
        (r"'a\tb'", r"a\tb"),
        ("2024-06-01 # a date", "2024-06-01"),
        ("1.10", "1.10"),
        ("1_000", "1_000"),
        ("plain", "plain"),
    ],
)
def test_the_data_folder_has_the_name_in_the_config_file(host, tmp_path, written, name):
    config = write_config(tmp_path, f"data-dir = {written}")
    command = (BIN / "shardstep-server", "--listen", 0, "--config", config)
    host.start("env", "--chdir", tmp_path, *command).expect("listening on")
    assert (tmp_path / name / "server.json").exists()


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("[server]\nthreads = 1", "table [server]. Put every setting at the top level"),
        ("[server]\nmemory = 1GiB", "table [server]"),
        ("[[server]]\nthreads = 1", "table [server]"),
        ("limits.memory = 1", "table [limits]"),
        ("threads = [1, 2]", 'gives "threads" 2 values'),
        ("memory = 16 GiB", "in quotes if it has a space"),
        ("threads = 1\nmemory: 1GiB", "not valid TOML (line 2"),
        ('memory = "1,5GiB"', '"1,5GiB" is not a size'),
        ("memory = 1.5", '"1.5" is not a size'),
        ('memory = "1.5GiG"', "is not a size"),
        ('memory = "16.0EiB"', "is not a size"),
        ("listen: 127.0.0.1", 'unknown key "listen: 127.0.0.1"'),
        ("# A comment.\rthreads = 1\r", "CR alone"),
        ("shutdown-timeout = nan", "not a number of seconds"),
        ("threads = 1".encode("utf-16"), "not UTF-8"),
        pytest.param("#" * (1 << 20) + "\n", "larger than 1.0 MiB", id="large"),
        pytest.param("a." * 400_000 + "a = 1", "dots", id="deep"),
    ],
)
def test_a_config_file_that_cannot_be_followed_names_the_cause(host, tmp_path, text, phrase):
    host.launch_server("--config", write_config(tmp_path, text)).fails(64, phrase)
