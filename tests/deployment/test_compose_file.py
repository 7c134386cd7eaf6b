"""Static checks of docker-compose.yml."""

import json

import pytest

from testkit.topology import load_compose_config


@pytest.fixture(scope="module")
def services():
    return load_compose_config()["services"]


def test_only_gateway_is_published_and_only_on_loopback(services):
    [(name, ports)] = [(name, service["ports"]) for name, service in services.items() if "ports" in service]
    assert (name, [port["host_ip"] for port in ports]) == ("gateway", ["127.0.0.1"])


def test_every_container_is_unprivileged_scalable_and_health_checked(services):
    assert services.keys() == {"secrets", "gateway", "depth", "signature", "worker", "redis", "postgres"}
    for name, service in services.items():
        assert (service["user"], service["cap_drop"]) == ("999:999", ["ALL"])
        assert "container_name" not in service
        assert ("healthcheck" in service) == (name != "secrets")


def test_secrets_come_only_from_volume_with_single_writer(services):
    for name, service in services.items():
        [mount] = [mount for mount in service["volumes"] if mount["source"] == "secrets"]
        assert mount.get("read_only", False) == (name != "secrets")
        assert name == "secrets" or service["depends_on"]["secrets"]["condition"] == "service_completed_successfully"
        for variable, value in service.get("environment", {}).items():
            assert not (value and variable.endswith(("PASSWORD", "_KEY"))), variable
    assert "requirepass" not in json.dumps(services)


def test_up_rebuilds_every_image_that_is_built_from_the_checkout(services):
    pull_policies = {name: service.get("pull_policy") for name, service in services.items() if "build" in service}
    assert pull_policies == dict.fromkeys(["secrets", "gateway", "depth", "signature", "worker"], "build")


def test_third_party_images_are_the_open_source_servers(services):
    images = {service["image"].partition(":")[0] for service in services.values() if "image" in service}
    assert images == {"valkey/valkey", "postgres"}


def test_retention_settings_of_the_shell_reach_gateway_and_worker():
    services = load_compose_config(face_ttl_s=60, job_ttl_s=600)["services"]
    for variables in (services[name]["environment"] for name in ("gateway", "worker")):
        assert (variables["RILIEVO_FACE_TTL_S"], variables["RILIEVO_JOB_TTL_S"]) == ("60", "600")
