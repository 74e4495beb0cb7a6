"""The alert rules and the dashboard, in a real Prometheus."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client import CollectorRegistry, start_http_server

import weightsync
from engine_server import Server, weights_for
from scraping import AWKWARD, PATIENCE, eventually
from weightsync import metrics
from weightsync.integrations import Driver
from weightsync.metrics._families import FAMILIES

ROOT = Path(__file__).parents[3]
RULES = ROOT / "configs/monitoring/alerts.yml"
DASHBOARD = ROOT / "configs/monitoring/dashboard.json"
PATH = os.pathsep.join([str(ROOT / ".prometheus/usr/bin"), os.environ["PATH"]])
PROMETHEUS, PROMTOOL = (shutil.which(name, path=PATH) for name in ("prometheus", "promtool"))

pytestmark = pytest.mark.skipif(
    not (PROMETHEUS and PROMTOOL), reason="scripts/test-prometheus.sh provides Prometheus"
)

# For each alert, series with a sample each minute: as they make it fire at minute 70, and as they
# nearly do.
CASES = {
    "EngineDown": [('engine_state{engine="e",state="down"}', "0x67 1x2", "0x69 1")],
    "EngineDirty": [('engine_state{engine="e",state="dirty"}', "0x67 1x2", "0x69 1")],
    "EngineStaysPaused": [('engine_paused_seconds{engine="e"}', "0x64 60+60x5", "0x65 60+60x4")],
    "EngineBehind": [('engine_lag_versions{engine="e"}', "0x69 3", "2x70")],
    "EngineBehind for long": [('engine_lag_seconds{engine="e"}', "0x64 60+60x5", "0x65 60+60x4")],
    "ConsumerBehind": [
        ('consumer_lag_seconds{consumer="c"}', "0x63 60+60x6", "0x65 60+60x4"),
        ("consumers_required{}", "1x70", "1x70"),
    ],
    "ConsumerBehind but not a driver's": [
        ('consumer_lag_seconds{consumer="c"}', "900x70", "900x70"),
        ("consumers_required{}", "1x70", "_x70"),
    ],
    "TooFewConsumers": [
        ('consumers{connection="connected"}', "2x60 1x9", "2x66 1x3"),
        ("consumers_required{}", "2x70", "2x70"),
    ],
    "UpdateFailed": [
        ('updates_total{result="failed"}', "0x65 1x4", "0x50 1x19"),
        ('updates_total{result="ok"}', "0+1x70", "0+1x70"),
    ],
    "StepKeepsFailing": [('failures_total{step="pause"}', "0x60 1 2 3x7", "0x60 1 2x8")],
    "NoUpdates": [("last_update_timestamp_seconds{}", "540x70", "660x70")],
    "TrainerStalls": [("stall_seconds_sum{}", "0+13x70", "0+11x70")],
    "PausesAreLong": [
        ("pause_seconds_sum{}", "0+31x70", "0+58x70"),
        ("pause_seconds_count{}", "0+1x70", "0+2x70"),
    ],
    "TrainerGone": [("versions_published{}", "1x60 stale", "1x68 stale")],
}


def test_each_alert_fires_when_it_should_and_not_just_short_of_that(tmp_path):
    def simulate(title, rows):
        inputs = [
            {"series": f"weightsync_{series.replace('{', labels)}", "values": values}
            for series, *both in rows
            for kind, values in zip(("bad", "good"), both, strict=True)
            for labels in [f'{{job="j",instance="{kind}",endpoint="{kind}",']
        ]
        firing = f'{{alertname="Weightsync{title.split()[0]}",endpoint="bad"}}'
        query = 'count by (alertname, endpoint) (ALERTS{alertstate="firing"})'
        check = {"expr": query, "eval_time": "70m", "exp_samples": [{"labels": firing, "value": 1}]}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    alerts = re.findall(r"alert: Weightsync(\w+)", RULES.read_text())
    assert set(alerts) == {title.split()[0] for title in CASES}
    for series, *_ in (row for rows in CASES.values() for row in rows):
        family = FAMILIES[re.sub(r"(_sum|_count)?{.*", "", series)]
        assert tuple(re.findall(r"(\w+)=", series)) == family.labels
    tests = {"rule_files": [str(RULES)], "tests": [simulate(*case) for case in CASES.items()]}
    (tmp_path / "tests.json").write_text(json.dumps(tests))
    subprocess.run([PROMTOOL, "test", "rules", tmp_path / "tests.json"], check=True)


class Prometheus:
    """It scrapes a registry, and evaluates the rules, several times a second."""

    def __init__(self, stack, folder, registry):
        exporter, _ = start_http_server(0, "127.0.0.1", registry)
        stack.callback(exporter.server_close)
        stack.callback(exporter.shutdown)
        targets = [{"targets": [f"127.0.0.1:{exporter.server_port}"]}]
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "200ms"},
            "rule_files": [str(RULES)],
            "scrape_configs": [{"job_name": "trainer", "static_configs": targets}],
        }
        (folder / "config.json").write_text(json.dumps(config))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = [PROMETHEUS, "--config.file=config.json", "--storage.tsdb.path=data"]
        command.append(f"--web.listen-address={self._address}")
        self._process = stack.enter_context(subprocess.Popen(command, cwd=folder))
        stack.callback(self._process.kill)

    def get(self, path, **arguments):
        url = f"http://{self._address}/api/v1/{path}?{urlencode(arguments)}"
        with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE) as answer:
            return json.load(answer)["data"]

    def query(self, text):
        """Only those series that have a number."""
        return [
            each for each in self.get("query", query=text)["result"] if each["value"][1] != "NaN"
        ]

    def has_scraped(self):
        assert self._process.poll() is None
        with suppress(OSError):
            return self.query("count_over_time(weightsync_versions_published[1m]) > 1")
        return False

    def alerts(self):
        """The summary of each one that is pending or firing, by its name."""
        found = self.get("alerts")["alerts"]
        return {each["labels"]["alertname"]: each["annotations"]["summary"] for each in found}


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


def test_a_live_job_fills_the_dashboard_and_raises_alerts_only_once_it_fails(
    stack, tmp_path, endpoint
):
    def fail_halfway():
        update = servers[1].consumers[0].poll()
        update.begin()
        update.abort("out of order")

    servers, registry = [Server("good"), Server(AWKWARD), Server("dying")], CollectorRegistry()
    for server in servers:
        stack.callback(server.stop)
    driver = stack.enter_context(Driver([each.engine for each in servers], endpoint))
    producer = stack.enter_context(weightsync.Producer(f"{endpoint}-2"))
    consumer = stack.enter_context(weightsync.Consumer(producer.endpoint))
    metrics.export(driver, registry=registry)
    metrics.export(producer, registry=registry)
    prometheus = Prometheus(stack, tmp_path, registry)
    driver.update(weights_for(1), version=1)
    eventually(prometheus.has_scraped)
    assert prometheus.alerts() == {}

    consumer.close()
    servers[1].receive = lambda rank: fail_halfway()
    servers[2].stop()
    for version in (2, 3, 4):
        with pytest.raises(weightsync.PeerError):
            driver.update(weights_for(version), version=version)
    expected = "EngineDown EngineDirty EngineBehind TooFewConsumers UpdateFailed StepKeepsFailing"
    names = {f"Weightsync{name}" for name in expected.split()}
    eventually(lambda: prometheus.alerts().keys() >= names)
    alerts = prometheus.alerts()
    assert alerts["WeightsyncEngineDirty"] == f"Engine {AWKWARD} has partly overwritten weights"
    assert alerts["WeightsyncEngineDown"].startswith("Engine dying ")
    assert not prometheus.query('ALERTS{engine="good"}')
    [group] = prometheus.get("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    for name in set(re.findall(r"weightsync_\w+", RULES.read_text())):
        assert prometheus.query(name), name

    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$endpoint", ".+").replace("$window", "10m")
            series = prometheus.query(query)
            assert series, query
            assert (
                set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series[0]["metric"].keys()
            )
