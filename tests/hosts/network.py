"""Routers in network namespaces, joined by a bridge in the front's. No namespace has a route out."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import yaml

from tests.support.router import COMMAND, alive, http, wait_for

MANIFESTS = Path(__file__).parents[2] / "deploy" / "kubernetes"
_NEW_NETWORK = 0x40000000
# `ip netns exec` gives each command mounts of its own, so the machine's files stay as they are.
_OWN_NAMES = 'for f in hosts host.conf nsswitch.conf; do mount --bind "$0/$f" /etc/$f || exit; done; exec "$@"'


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def deployed_config(name):
    return yaml.safe_load((MANIFESTS / "config" / f"{name}.yaml").read_text())


class Node:
    def __init__(self, network, name, address):
        self.address = address
        self.namespace = f"router-test-{os.getpid()}-{name}"
        self._network = network
        self.folder = network.folder / name
        self.folder.mkdir()
        ip(f"netns add {self.namespace}")
        network.callback(ip, f"netns delete {self.namespace}")
        ip(f"-n {self.namespace} link set lo up")
        self._inside = network.enter_context(ThreadPoolExecutor(1, initializer=self._enter))

    def spawn(self, *command, **options):
        prefix = ["ip", "netns", "exec", self.namespace, "sh", "-c", _OWN_NAMES, self._network.folder]
        env = os.environ | {"XDG_STATE_HOME": str(self.folder), "TRTLLM_ROUTER_ADMIN_TOKEN": "token"}
        process = subprocess.Popen([*prefix, *command], env=env, **options)
        self._network.callback(_end, process)
        return process

    def serve(self, config):
        (self.folder / "router.yaml").write_text(yaml.safe_dump(config))
        with (self.folder / "log").open("w") as log:
            self.process = self.spawn(
                *COMMAND, "serve", "--config", self.folder / "router.yaml", stdout=log, stderr=log
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def get(self, port, path):
        """None if nothing listens."""
        with suppress(OSError):
            url, headers = f"http://127.0.0.1:{port}{path}", {"authorization": "Bearer token"}
            return self._inside.submit(http, url, headers=headers).result()

    def ready(self):
        assert self.process.poll() is None, self.log
        return (response := self.get(8000, "/v2/health/ready")) and response.status == 200

    def _enter(self):
        """Moves this thread alone."""
        with open(f"/run/netns/{self.namespace}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _NEW_NETWORK) == 0


class Network(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        (folder / "host.conf").write_text("multi on\n")
        (folder / "hosts").touch()

    def build(self, hosts):
        self.front = front = Node(self, "front", "192.0.2.1")
        ip(f"-n {front.namespace} link add name switch up type bridge")
        ip(f"-n {front.namespace} address add {front.address}/24 dev switch")
        self.hosts = [Node(self, f"host{index}", f"192.0.2.{10 + index}") for index in range(hosts)]
        for index, host in enumerate(self.hosts):
            ip(f"-n {front.namespace} link add port{index} up master switch type veth peer eth0 netns {host.namespace}")
            ip(f"-n {host.namespace} address add {host.address}/24 dev eth0")
            ip(f"-n {host.namespace} link set eth0 up")

    def publish(self, *hosts):
        """What the headless Service's name resolves to. The file is never cut short, so no lookup finds it empty."""
        lines = "127.0.0.1 localhost\n" + "".join(f"{host.address} trtllm-hosts\n" for host in hosts)
        with (self.folder / "hosts").open("r+") as file:
            file.write(lines.ljust(512, "\n"))


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def _end(process):
    if process.poll() is None:
        members = family(process)
        process.kill()
        process.wait()
        wait_for(lambda: not any(map(alive, members)), "every process to end")
