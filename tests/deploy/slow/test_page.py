"""The status page in a real browser. It leaves light.png and dark.png in its temporary folder."""

import json
import signal

import pytest

from tests.processes import wait_until
from tests.watch.browser import Browser
from tests.watch.replicated import Replicated
from tests.watch.watched import HOSTILE_NAME, TOKEN, is_timed, job_when, start_server, start_worker

pytestmark = pytest.mark.slow


def shortest_line(browser, selector):
    """The fewest segments in any of these paths."""
    paths = f"[...document.querySelectorAll('{selector}')].map(path => path.getAttribute('d'))"
    return min((path.count("L") for path in browser.evaluate(paths)), default=0)


def test_the_page_follows_a_server_from_login_to_its_end(host, images, tmp_path):
    token = tmp_path / "token"
    token.touch(0o600)
    token.write_text(TOKEN)
    server = start_server(host, "--http-token-file", token)
    browser = Browser(host, tmp_path)
    browser.open(f"http://{server.http}/")
    browser.expect("This server needs a token")
    for offered, outcome in (("wrong", "refused that token"), (TOKEN, "No job is running")):
        browser.type("#token", offered)
        browser.click("#login button")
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
    browser.expect("Pushes by staleness")
    for charts in (".pace path", ".traffic path", ".history path"):
        wait_until(lambda charts=charts: shortest_line(browser, charts) >= 8, charts)

    browser.expect(r'<img src=x onerror="window.broken=1"> \x1b[2J \n\x0a} é')
    assert browser.evaluate("[document.images.length, 'broken' in window]") == [0, False]

    ranks[1].signal(signal.SIGSTOP)
    slow = "document.querySelector('.slow .waiting')?.innerText"
    assert "rank 1" in wait_until(lambda: browser.evaluate(slow), "the step to be shown as slow")
    backgrounds = set()
    for scheme in ("light", "dark"):
        browser.prefer(scheme)
        backgrounds.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
        browser.screenshot(tmp_path / f"{scheme}.png")
    assert len(backgrounds) == 2

    browser.click("#download")
    timeline = tmp_path / "shardstep-timeline.json"
    wait_until(lambda: timeline.exists() and timeline.stat().st_size, "the download")
    assert "compute" in {event["name"] for event in json.loads(timeline.read_text())["traceEvents"]}

    fetched = browser.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert set(fetched) == {f"http://{server.http}/{route}" for route in ("status", "timeline")}
    assert browser.errors() == []

    server.kill()
    browser.expect("The server is unreachable")
    host.server("--http", server.http, "--http-token-file", token)
    browser.expect("No job is running")
    assert "unreachable" not in browser.evaluate("document.body.innerText")


def test_the_page_follows_a_job_with_replicas_as_it_loses_servers(host, images, tmp_path):
    cluster = Replicated(host, images)
    browser = Browser(host, tmp_path)
    browser.open(f"http://{cluster.servers[2].http}/")
    for text in ("2 replicas", "its coordinator shows its steps", "Shards served here"):
        browser.expect(text)

    cluster.servers[0].kill()
    coordinator, _ = cluster.settle()
    browser.open(f"http://{coordinator.http}/")
    browser.expect(f"The run is without {cluster.servers[0].address}.")
    browser.expect("6 of 6")

    next(server for server in cluster.servers[1:] if server is not coordinator).kill()
    for text in ("parked until its next run", "can reach 2 of its 3 servers", "parked: "):
        browser.expect(text)
    assert "The run is without" not in browser.evaluate("document.body.innerText")
    assert browser.errors() == []
