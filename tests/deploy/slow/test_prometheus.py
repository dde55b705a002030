"""deploy/prometheus, under promtool and a real Prometheus."""

import json
import re
import shutil
import urllib.parse

import pytest

from tests.deploy import train
from tests.deploy.slow.machines import DEPLOY, new_token, run
from tests.processes import wait_until

pytestmark = pytest.mark.slow

FOLDER = DEPLOY / "prometheus"
RULES = (FOLDER / "alerts.yml").read_text()
ALERTS = set(re.findall(r"- alert: (\w+)", RULES))


class Watched:
    """Two servers with a running job, and a Prometheus with the sample configuration."""

    def __init__(self, site, folder):
        self.machine = site.machine()
        shutil.copy(FOLDER / "alerts.yml", folder)
        self.token = new_token(folder / "http-token")
        new_token(folder / "token")
        secret = {"SHARDSTEP_TOKEN_FILE": folder / "token"}
        config = (FOLDER / "prometheus.yml").read_text().replace("15s", "1s")
        self.hosts = ["127.0.0.2", "127.0.0.3"]
        self.servers = []
        for number, host in enumerate(self.hosts):
            config = config.replace(f"server-{number}:", f"{host}:")
            flags = (f"--listen={host}:7100", f"--http={host}:7101", f"--data-dir={folder / host}")
            flags += ("--http-token-file", folder / "http-token")
            self.servers.append(self.machine.start("shardstep-server", *flags, **secret))
        config += "  - job_name: tokenless\n    static_configs: [targets: [127.0.0.2:7101]]\n"
        self.config = folder / "prometheus.yml"
        self.config.write_text(config)

        self.machine.start(
            *train.COMMAND,
            *("--steps", 10**6, "--slow-until", folder / "never"),
            SHARDSTEP_SERVERS=",".join(f"{host}:7100" for host in self.hosts),
            SHARDSTEP_JOB="watched",
            **secret,
        ).expect("has done step 2")
        self.machine.start(
            "prometheus",
            f"--config.file={self.config}",
            f"--storage.tsdb.path={folder / 'series'}",
            "--web.listen-address=127.0.0.1:9090",
        ).expect("Server is ready")
        wait_until(lambda: self.query('sum(up{job="shardstep"}) == 2'), "both scrapes")

    def api(self, path):
        status, body = self.machine.get(f"http://127.0.0.1:9090/api/v1/{path}")
        assert status == 200, body
        return json.loads(body)["data"]

    def query(self, text):
        return self.api(f"query?query={urllib.parse.quote(text)}")["result"]


@pytest.fixture(scope="module")
def watched(shared_site, tmp_path_factory):
    return Watched(shared_site, tmp_path_factory.mktemp("prometheus"))


def test_every_rule_has_a_unit_test_that_passes():
    tests = FOLDER / "alerts_test.yml"
    assert set(re.findall(r"alertname: (\w+)", tests.read_text())) == ALERTS
    run("promtool", "check", "rules", "--lint-fatal", FOLDER / "alerts.yml")
    run("promtool", "test", "rules", tests)


def test_promtool_passes_the_configuration_and_the_metrics(watched):
    run("promtool", "check", "config", watched.config)
    for host in watched.hosts:
        status, metrics = watched.machine.get(f"http://{host}:7101/metrics", watched.token)
        assert status == 200 and 'job_name="watched"' in metrics
        run("promtool", "check", "metrics", stdin=metrics)


def test_prometheus_sees_the_job_advance(watched):
    wait_until(lambda: watched.query('delta(shardstep_job_step{job_name="watched"}[1m]) > 0'), "it")


def test_a_scrape_without_the_token_gets_nothing(watched):
    def error():
        targets = watched.api("targets")["activeTargets"]
        return next(target for target in targets if target["scrapePool"] == "tokenless")[
            "lastError"
        ]

    assert "401" in wait_until(error, "the scrape")
    assert not watched.query('{job="tokenless", __name__=~"shardstep_.*"}')


def test_every_metric_that_the_rules_name_is_scraped(watched):
    names = set(re.findall(r"shardstep_\w+", RULES))
    assert len(names) > 10
    for name in names:
        label = ', job_name="watched"' * name.startswith("shardstep_job_")
        label = "" if name == "shardstep_job_limit" else label
        assert watched.query(f'{name}{{cluster="main"{label}}}'), name


def test_no_alert_is_raised_until_a_server_is_lost(watched):
    def rules():
        return [rule for group in watched.api("rules")["groups"] for rule in group["rules"]]

    def raised():
        return {rule["name"] for rule in rules() if rule["alerts"]}

    wait_until(
        lambda: {rule["name"] for rule in rules() if rule["health"] == "ok"} == ALERTS, "all"
    )
    assert not raised()
    watched.servers[1].kill()
    assert wait_until(raised, "an alert") == {"ShardstepServerDown"}
