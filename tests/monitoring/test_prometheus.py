"""The dashboard, the alerts and the autoscaler's metrics, on a real Prometheus."""

import json
import math
import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from string import Template

import httpx2
import pytest
import yaml

from tests.support.checkpoints import ROOT
from tests.support.servers import Stack, free_port, generate_all, user, wait_until

MONITORING = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
QUERIES = [each["expr"] for panel in DASHBOARD["panels"] for each in panel.get("targets", [])]
[ALERTS] = (
    group["rules"] for group in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
)
ALERT_CASES = Path(__file__).with_name("alert_cases.yaml")
TENANTS = '[alice]\nkeys = ["sk-alice"]\n[bob]\nkeys = ["sk-bob"]\nmax_in_flight = 1\n'
SUM = user("What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14 + 3 - 9 + 11?")


@contextmanager
def running_prometheus(folder, servers):
    """Yields a function from a query to its series. The servers get labels as pods would."""
    targets = [
        {"targets": [server.metrics_address], "labels": {"namespace": "demask", "pod": pod}}
        for pod, server in servers.items()
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yaml")],
        "scrape_configs": [{"job_name": "pods", "static_configs": targets}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]

    def query(expression):
        with suppress(httpx2.ConnectError):
            response = http.get("/api/v1/query", params={"query": expression})
            assert response.status_code in (200, 503), response.text  # 503 is for its start-up.
            if response.is_success:
                return response.json()["data"]["result"]
        return []

    with (
        subprocess.Popen(["prometheus", *flags], cwd=folder) as process,
        httpx2.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):
        try:
            yield query
        finally:
            process.kill()


def values(series):
    return [float(each["value"][1]) for each in series]


@pytest.fixture(scope="module")
def query(tmp_path_factory):
    """Prometheus has scraped before, during and after a load that queues and meets a limit."""
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "tenants.toml").write_text(TENANTS)
    router_flags = {"metrics_port": 0, "tenant_file": folder / "tenants.toml"}
    with (
        Stack(1, router_flags, metrics_port=0, max_running=2) as stack,
        running_prometheus(folder, {"router": stack.router, "shard": stack.shard}) as query,
    ):
        wait_until(lambda: values(query("sum(up)")) == [2])
        while not query("max_over_time(demask_shard_waiting[10m]) > 0"):
            generate_all(stack.address, [(SUM, {})] * 12, api_key="sk-alice")
        generate_all(stack.address, [(SUM, {})] * 4, api_key="sk-bob")
        wait_until(lambda: query('demask_router_tenant_requests_total{outcome="rate_limited"} > 0'))
        yield query


@pytest.mark.parametrize("model", [".*", "demask-demo"])
@pytest.mark.parametrize("expression", QUERIES)
def test_every_query_of_the_dashboard_returns_data(query, expression, model):
    filled = Template(expression).substitute(model=model, namespace="demask", __rate_interval="10m")
    found = values(query(filled))
    assert found and all(map(math.isfinite, found))


@pytest.mark.parametrize(("name", "value"), [("model", "demask-demo"), ("namespace", "demask")])
def test_the_dashboards_menus_find_their_values(query, name, value):
    [variable] = (each for each in DASHBOARD["templating"]["list"] if each["name"] == name)
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert {each["metric"][label] for each in query(metric)} == {value}


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_an_alert_reads_series_that_the_servers_have(query, rule):
    selectors = re.findall(r"demask_\w+(?:\{.*?\})?", rule["expr"])
    assert selectors and all(map(query, selectors))


def test_promtool_fires_each_alert():
    cases = yaml.safe_load(ALERT_CASES.read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in ALERTS}
    subprocess.run(["promtool", "test", "rules", ALERT_CASES], check=True)


def test_the_adapters_queries_give_each_metric_that_the_autoscaler_reads(query):
    [rule] = yaml.safe_load((MONITORING / "adapter-values.yaml").read_text())["rules"]["custom"]
    scaler = yaml.safe_load((ROOT / "deploy/k8s/components/autoscaling/shard.yaml").read_text())
    names = {metric["pods"]["metric"]["name"] for metric in scaler["spec"]["metrics"]}
    assert {each["metric"]["__name__"] for each in query(rule["seriesQuery"])} == names
    for name in names:
        filled = {
            "Series": name,
            "GroupBy": "pod",
            "LabelMatchers": 'namespace="demask",pod="shard"',
        }
        expression = re.sub(
            r"<<\.(\w+)>>", lambda match, filled=filled: filled[match[1]], rule["metricsQuery"]
        )
        assert [each["metric"] for each in query(expression)] == [{"pod": "shard"}]
