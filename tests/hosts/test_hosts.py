"""The deployed front config, before three hosts, under load."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.hosts.load import CLIENTS
from tests.hosts.network import MANIFESTS, Network, deployed_config, family
from tests.support.router import sim, wait_for

MODELS = ("llm", "llm")  # both protocols use the name that the hosts give it


@pytest.fixture
def network(tmp_path):
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make network namespaces")
    with Network(tmp_path) as network:
        network.build(hosts=3)
        yield network


class Front:
    def __init__(self, node):
        self.node = node
        self.records = node.folder / "records"

    def workers(self, host):
        """A host is one worker for each protocol."""
        return [w for w in self.node.get(8002, "/admin/status").json["workers"] if f"{host.address}:" in w["url"]]

    def answers(self):
        return [json.loads(line) for line in self.records.read_text().split("\n")[:-1]]

    def failures(self):
        return [answer for answer in self.answers() if answer["error"]]

    def wait_until_used(self, host):
        """Returns the ids of its workers."""

        def used():
            ids = {worker["id"] for worker in self.workers(host)}
            return len(ids) == 2 and ids <= {answer["worker"] for answer in self.answers()} and ids

        return wait_for(used, f"answers from {host.address}")

    def wait_until_busy(self, host):
        wait_for(lambda: all(worker["in_flight"] for worker in self.workers(host)), f"load on {host.address}")

    def wait_for_every_client(self):
        before = len(self.answers())
        wait_for(lambda: len({a["prompt"] for a in self.answers()[before:]}) == CLIENTS, "an answer for each client")

    @contextmanager
    def under_load(self):
        with self.records.open("w") as file:
            command = [sys.executable, "-m", "tests.hosts.load", *MODELS]
            load = self.node.spawn(*command, stdin=subprocess.PIPE, stdout=file, cwd=MANIFESTS.parents[1])
        yield
        load.stdin.close()
        assert load.wait(90) == 0


def test_hosts_come_and_go_under_load(network, tiny_model):
    first, second, third = network.hosts
    model = sim(tiny_model, replicas=1, engine_args={"step_s": 0.02})
    network.publish(first, second)
    network.front.serve(deployed_config("front"))
    for host in (first, second):
        host.serve(deployed_config("host") | {"models": {"llm": model}})
    wait_for(lambda: all(node.ready() for node in (first, second, network.front)), "the routers")
    front = Front(network.front)

    with front.under_load():
        front.wait_until_used(first)
        doomed = front.wait_until_used(second)

        # A pod is in DNS from before it listens.
        network.publish(first, second, third)
        third.serve(deployed_config("host") | {"models": {"llm": model}})
        front.wait_until_used(third)

        # A host that is only taken out of DNS finishes what it has, and can come back.
        front.wait_until_busy(third)
        network.publish(first, second)
        wait_for(lambda: not front.workers(third), "the front to drop the host")
        network.publish(first, second, third)
        front.wait_until_used(third)

        # A deleted pod gets SIGTERM, and is in DNS until it has gone.
        front.wait_until_busy(first)
        first.process.terminate()
        assert first.process.wait(90) == 0
        network.publish(second, third)
        wait_for(lambda: not front.workers(first), "the front to drop the host")
        front.wait_for_every_client()
        assert front.failures() == []

        # Stopped first, so that it surely dies with requests in hand, and no part sees another die.
        members = family(second.process)
        front.wait_until_busy(second)
        send(members, signal.SIGSTOP)
        front.wait_until_busy(second)
        send(members, signal.SIGKILL)
        front.wait_for_every_client()

    for failure in front.failures():
        assert failure["api"] == "grpc_stream" and failure["worker"] in doomed, failure
    whole = {(answer["prompt"], answer["text"]) for answer in front.answers() if not answer["error"]}
    assert len(whole) == CLIENTS, "a prompt got two different answers"
    assert "a background task failed" not in network.front.log
    print(f"{len(front.answers())} requests, of which the killed host failed {len(front.failures())}")


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
