import pytest
import yaml

from router.config.load import load_config
from tests.hosts.network import MANIFESTS


@pytest.mark.parametrize(("config", "manifest"), [("host", "hosts"), ("front", "front")])
def test_each_config_loads_and_fits_its_pod(config, manifest):
    settings = load_config(MANIFESTS / "config" / f"{config}.yaml")
    deployment = next(yaml.safe_load_all((MANIFESTS / f"{manifest}.yaml").read_text()))
    pod = deployment["spec"]["template"]["spec"]
    ports = {port["name"]: port["containerPort"] for port in pod["containers"][0]["ports"]}
    assert ports == {name: getattr(settings.listen, f"{name}_port") for name in ("http", "grpc", "metrics")}
    assert settings.listen.host == "0.0.0.0"
    assert pod["terminationGracePeriodSeconds"] >= settings.shutdown_grace_s + 20
