"""The metrics add up, and the alert rules and the dashboard work with a real Prometheus."""

import json
import re
import shutil
import subprocess

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.outages import free_port
from tests.support.servers import PLUGIN, ROOT, Server, until
from worldsvc.client import Client

DEPLOY = ROOT / "deploy"
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="install Prometheus")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def busy():
    """Its sessions have moved, streamed late, and been refused."""
    flags = [PLUGIN / "ballast_model", "tabletop", "--memory-budget", "cpu=7MiB"]
    with Server(*flags) as server, Client(server.url) as client:
        sessions = [client.open(model="ballast") for _ in range(2)]
        for session in 2 * sessions:
            session.step()
        with sessions[0].stream(fps=120) as stream:
            stream.push(slices=3000)
            until(lambda: next(stream) and total(server, "worldsvc_late_chunks_total"))
        server.http.post("/v1/videos/sync", json={"model": "ballast", "prompt": "1"}).raise_for_status()
        server.http.get("/v1/models/none")
        yield server


def total(server, name, **labels):
    samples = [
        each for family in text_string_to_metric_families(server.http.get("/metrics").text) for each in family.samples
    ]
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def test_the_parts_add_up_and_the_released_names_stay(busy):
    whole = total(busy, "worldsvc_request_seconds_sum")
    assert 0 < total(busy, "worldsvc_stage_seconds_sum") <= whole == total(busy, "worldsvc_seconds_sum", stage="total")
    assert (
        total(busy, "worldsvc_budget_bytes", device="cpu")
        == total(busy, "worldsvc_bytes", device="cpu", use="budget")
        == 7 << 20
    )
    assert (
        total(busy, "worldsvc_used_bytes", use="budget") == 0 < total(busy, "worldsvc_used_bytes", use="session_state")
    )


@needs_prometheus
def test_promtool_accepts_the_rules_and_they_fire_when_they_should():
    subprocess.run(["promtool", "check", "rules", DEPLOY / "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", ROOT / "tests/operations/alert_cases.yml"], check=True)


@needs_prometheus
def test_each_query_of_the_dashboard_has_data_and_each_alert_its_metrics(busy, tmp_path):
    job = {"job_name": "worldsvc", "static_configs": [{"targets": [f"127.0.0.1:{busy.port}"]}]}
    (tmp_path / "config.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={tmp_path}/config.yml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]

    def has_data(query):
        query = query.replace("$__rate_interval", "1m").replace("$instance", ".*")
        try:
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
        except httpx.TransportError:
            return False
        assert answer.status_code in (200, 503), answer.text
        return answer.is_success and answer.json()["data"]["result"]

    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
    queries += [name for rule in rules for name in re.findall(r"worldsvc_\w+", rule["expr"])]
    with subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL) as prometheus:
        try:
            until(lambda: has_data("rate(worldsvc_request_seconds_count[1m])"))
            assert [query for query in queries if not has_data(query)] == []
        finally:
            prometheus.terminate()


def test_no_counter_falls_when_a_worker_is_replaced(busy):
    moves = total(busy, "worldsvc_moves_total")
    busy.kill_worker()
    until(lambda: total(busy, "worldsvc_worker_restarts_total") == total(busy, "worldsvc_workers_alive") == 1)
    assert total(busy, "worldsvc_moves_total") == moves > 0
    with Client(busy.url) as client:
        client.attach(busy.stats()["sessions"][0]["id"]).step()
    assert total(busy, "worldsvc_moves_total") == moves + 1
