"""The status page in a real browser. The tests leave screenshots in their temporary folders."""

import json
import re
import signal

import pytest

from tests.elastic.forks import Forked
from tests.processes import tool, wait_until
from tests.watch import python_jobs
from tests.watch.browser import Browser
from tests.watch.replicated import Replicated
from tests.watch.watched import (
    HOSTILE_NAME,
    TOKEN,
    fetch,
    is_timed,
    job_when,
    start_server,
    start_worker,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as chromium:
        yield chromium


@pytest.fixture
def browser(chromium):
    """Without the page of the test before, which complains that its server is gone."""
    chromium.get("about:blank")
    chromium.errors()
    chromium.prefer("light")
    return chromium


@pytest.fixture
def server(host):
    return start_server(host)


def wait_for_lines(browser, selector, segments):
    """Until there are such paths, and each has so many segments."""
    script = "return [...document.querySelectorAll(arguments[0])].map(p => p.getAttribute('d'))"

    def shortest():
        paths = browser.execute_script(script, selector)
        return min(((path or "").count("L") for path in paths), default=0)

    wait_until(lambda: shortest() >= segments, selector)


def facts(browser):
    """The large figures, by their labels."""
    return dict(fact.split("\n")[:2] for fact in browser.texts("dl > div"))


def assert_sound(browser):
    assert not re.search(r"undefined|NaN|Infinity|null|\[object", text := browser.text()), text
    assert not re.search(r'\bd="[^"]*(NaN|Infinity)', browser.page_source)
    assert browser.errors() == []


def test_the_page_follows_a_server_from_login_to_its_end(browser, host, images, tmp_path):
    token = tmp_path / "token"
    token.touch(0o600)
    token.write_text(TOKEN)
    server = start_server(host, "--http-token-file", token)
    browser.get(f"http://{server.http}/")
    browser.expect("This server needs a token")
    for offered, outcome in (("wrong", "refused that token"), (TOKEN, "No job is running")):
        browser.find("#token").send_keys(offered)
        browser.find("#login button").click()
        browser.expect(outcome)
    assert ["401" in error for error in browser.errors()] == [True, True]

    ranks = [start_worker(host, images, [server], "fixed", RANK=r, WORLD_SIZE=2) for r in range(2)]
    for _ in range(2):
        start_worker(host, images, [server], HOSTILE_NAME, "--mode", "async")
    for name in ("fixed", HOSTILE_NAME):
        job_when(server, name, lambda job: is_timed(job) and len(job["workers"]) == 2, TOKEN)
    server.signal(signal.SIGUSR1)
    # Not the checkpoint of step 0, which the page may never get to show.
    job = job_when(server, "fixed", lambda job: (job["checkpoint"] or {}).get("step"), TOKEN)
    saved = job["checkpoint"]
    browser.expect(f"step {saved['step']:,}")
    browser.expect("Gradients by staleness")
    for charts in (".pace path", ".traffic path", ".history path"):
        wait_for_lines(browser, charts, 8)

    browser.expect(r'<img src=x onerror="window.broken=1"> \x1b[2J \n\x0a} é')
    assert browser.execute_script("return [document.images.length, 'broken' in window]") == [
        0,
        False,
    ]

    ranks[1].signal(signal.SIGSTOP)
    (reason,) = wait_until(lambda: browser.texts(".slow .waiting"), "the step to be shown as slow")
    assert "rank 1" in reason
    backgrounds = set()
    for scheme in ("light", "dark"):
        browser.prefer(scheme)
        backgrounds.add(browser.find("body").value_of_css_property("background-color"))
        browser.save_screenshot(tmp_path / f"{scheme}.png")
    assert len(backgrounds) == 2

    browser.find("#download").click()
    timeline = browser.folder / "shardstep-timeline.json"
    wait_until(lambda: timeline.exists() and timeline.stat().st_size, "the download")
    assert "compute" in {event["name"] for event in json.loads(timeline.read_text())["traceEvents"]}

    fetched = browser.execute_script(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert set(fetched) == {f"http://{server.http}/{route}" for route in ("status", "timeline")}
    assert_sound(browser)

    server.kill()
    browser.expect("The server is unreachable")
    host.server("--http", server.http, "--http-token-file", token)
    browser.expect("No job is running")
    assert "unreachable" not in browser.text()


def test_the_page_follows_a_job_with_replicas_as_it_loses_servers(browser, host, images, tmp_path):
    cluster = Replicated(host, images)
    browser.get(f"http://{cluster.servers[2].http}/")
    for text in ("2 replicas", "its coordinator shows its steps", "Served here"):
        browser.expect(text)
    (shard,) = job_when(cluster.servers[2], "job", lambda job: True)["shards_seen"]
    assert facts(browser)["Served here"] == f"shard {shard}"
    assert browser.texts(".mode") == ["fixed job of 1 rank, 3 servers, 2 replicas"]
    assert_sound(browser)
    browser.save_screenshot(tmp_path / "backup.png")

    cluster.servers[0].kill()
    coordinator, _ = cluster.settle()
    browser.get(f"http://{coordinator.http}/")
    browser.expect(f"The run is without {cluster.servers[0].address}.")
    browser.expect("6 of 6")
    assert_sound(browser)
    browser.save_screenshot(tmp_path / "coordinator.png")

    next(server for server in cluster.servers[1:] if server is not coordinator).kill()
    for text in ("parked until its next run", "can reach 2 of its 3 servers", "parked: "):
        browser.expect(text)
    assert "The run is without" not in browser.text()
    assert_sound(browser)
    browser.save_screenshot(tmp_path / "parked.png")


@pytest.fixture
def cpp_pair(host, images, server):
    def start(*flags):
        return [
            start_worker(host, images, [server], "job", *flags, RANK=rank, WORLD_SIZE=2)
            for rank in range(2)
        ]

    return start


@pytest.fixture
def fork(host, server):
    def start(function, *arguments, count=2, **settings):
        job = {"SHARDSTEP_SERVERS": server.address, "SHARDSTEP_JOB": "job", "WORLD_SIZE": 2}
        job["SHARDSTEP_TIMEOUT"] = 600
        return [
            Forked(host, function, *arguments, variables=job | {"RANK": rank}, **settings)
            for rank in range(count)
        ]

    return start


def size(count):
    power = max(count.bit_length() - 1, 0) // 10
    # As JavaScript rounds: a half goes up.
    tenths = (20 * count // 1024**power + 1) // 2
    return f"{tenths / 10} {'KMGT'[power - 1]}iB" if power else f"{count} B"


@pytest.fixture
def check_job(browser, server, tmp_path):
    """Watches the server's one job train, then stops its workers to compare it with /status."""

    def status():
        return json.loads(fetch(server, "/status").text)

    def check(workers, kind, count="Step"):
        def trains():
            assert all(worker.running() for worker in workers), [w.output for w in workers]
            return any(is_timed(job) and len(job["workers"]) == 2 for job in status()["jobs"])

        wait_until(trains, "the job to train")
        browser.get(f"http://{server.http}/")
        for charts in (".pace path", ".traffic path", ".history path"):
            wait_for_lines(browser, charts, 3)
        (job,) = status()["jobs"]
        assert browser.texts(".title h2, .tag") == [job["name"], "running", f"{kind}, 1 server"]
        assert ("Seat" in browser.texts("th")) == (job["mode"] != "sync")
        assert bool(browser.texts(".staleness")) == (job["mode"] == "async")
        if job["mode"] == "local":
            assert browser.texts(".timing") == []
        else:
            (parts,) = wait_until(lambda: browser.texts(".timing .parts"), "the time of a step")
            assert re.fullmatch(r"compute .*s · link .*s · servers .*s · waiting for .*s", parts)
        assert_sound(browser)
        browser.save_screenshot(tmp_path / "page.png")

        for worker in workers:
            worker.signal(signal.SIGSTOP)

        def agrees():
            report = status()
            (job,) = report["jobs"]
            figures = {count: f"{job['step']:,}", "Workers": "2", "Jobs": "1"}
            figures["Memory reserved"] = size(report["memory_reserved_bytes"])
            if job["checkpoint"]:
                figures["Last checkpoint"] = f"step {job['checkpoint']['step']:,}"
            totals = [f"{size(job[way])} in all" for way in ("received_bytes", "sent_bytes")]
            totals.append(f"{size(job['reserved_bytes'])} of memory reserved here")
            shown = figures.items() <= facts(browser).items()
            return shown and all(total in browser.text() for total in totals) and job

        job = wait_until(agrees, "the page to agree with /status")
        assert browser.texts("td.process") == [w["name"] or w["process"] for w in job["workers"]]
        assert browser.texts("td:first-child") == [str(w["rank"]) for w in job["workers"]]
        assert_sound(browser)
        return job

    return check


def test_a_fixed_job(cpp_pair, check_job):
    check_job(cpp_pair(), "fixed job of 2 ranks")


def test_a_fixed_job_that_steps_on_the_workers(fork, check_job):
    ranks = fork(python_jobs.train_linear, step_on="workers")
    check_job(ranks, "fixed job of 2 ranks, stepped on the workers")


def test_a_process_group_counts_collectives_and_has_no_checkpoint(
    browser, fork, check_job, tmp_path
):
    ranks = fork(python_jobs.all_reduce, tmp_path / "store")
    check_job(ranks, "process group of 2 ranks", count="Collectives")
    assert facts(browser)["Last checkpoint"] == "not kept"
    assert "Step" not in browser.text()


def test_an_elastic_job_that_loses_a_worker(browser, cpp_pair, check_job):
    workers = cpp_pair("--slots", 4)
    check_job(workers, "elastic job of 4 slots")
    workers[0].signal(signal.SIGCONT)
    workers[1].kill()
    browser.expect("1 lost")
    (name,) = browser.texts("td.process")
    assert f":{workers[0].pid}" in name
    assert_sound(browser)


def test_an_asynchronous_job_shows_its_staleness(browser, cpp_pair, check_job):
    job = check_job(cpp_pair("--mode", "async"), "asynchronous job")
    (summary,) = browser.texts(".staleness .top")
    mean, most = re.fullmatch(r"mean (\S+), max (\d+)", summary).groups()
    counts = {entry["staleness"]: entry["pushes"] for entry in job["staleness"]}
    total = sum(staleness * pushes for staleness, pushes in counts.items())
    assert float(mean) == pytest.approx(total / sum(counts.values()), abs=0.01)
    assert int(most) == max(counts)


def test_a_job_with_local_steps(fork, check_job):
    check_job(fork(python_jobs.train_linear, mode="local", local_steps=8), "job with local steps")


def test_a_job_with_an_embedding_table(fork, check_job):
    check_job(fork(python_jobs.train_table), "fixed job of 2 ranks")


def test_the_host_of_a_remote_module_is_not_shown_as_a_worker(fork, check_job):
    fork(python_jobs.serve_encoder, count=1)
    check_job(fork(python_jobs.call_encoder), "fixed job of 2 ranks")


def test_a_slow_rank_is_named_with_advice(browser, server, fork):
    fork(python_jobs.train_with_a_slow_rank)
    browser.get(f"http://{server.http}/")
    browser.expect("Advice: the others wait for rank 1.")
    browser.expect("· waiting for rank 1 ")
    assert_sound(browser)


def test_a_job_that_waits_for_a_rank_then_trains_and_is_stopped(browser, host, images, server):
    start_worker(host, images, [server], "job", RANK=0, WORLD_SIZE=2)
    browser.get(f"http://{server.http}/")
    browser.expect(f"rank 1 of 2 has not reached {server.address}")
    assert browser.texts(".state") == ["starting"]
    assert "none taken yet" in browser.text()
    assert_sound(browser)

    start_worker(host, images, [server], "job", RANK=1, WORLD_SIZE=2)
    wait_until(lambda: facts(browser)["Step"] != "0", "a step")
    tool("jobs", "stop", "job", "--servers", server.address, program="shardstep")
    browser.expect("No job is running on this server. shardstep jobs list shows")
    assert browser.texts(".job") == []
    assert_sound(browser)
