"""python -m scripts.benchmark [PART...]: needs the dev extra, and NGINX on PATH. Run it on an idle machine."""

import resource
import sys
import tempfile

import uvloop

from scripts.benchmark import capacity, costs, failures, kv_cache, scale, stalls
from tests.support.files import write_tiny_model

PARTS = {
    "events": costs.events,
    "grpc": costs.grpc_messages,
    "relay": costs.relay,
    "first-token": costs.first_token,
    "interfaces": costs.interfaces,
    "throughput": scale.throughput,
    "memory": scale.memory,
    "scheduler": scale.scheduler,
    "commands": scale.commands,
    "catalogue": scale.catalogue,
    "stalls": stalls.stalls,
    "failover": failures.failover,
    "overload": failures.overload,
    "capacity": capacity.capacity,
    "slices": kv_cache.slices,
    "host-cache": kv_cache.host_cache,
}

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"there is no part {unknown.pop()!r}; use any of: {', '.join(PARTS)}")
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
with tempfile.TemporaryDirectory() as folder:
    model = write_tiny_model(folder, max_position_embeddings=200_000)
    for name in sys.argv[1:] or PARTS:
        print(f"\n{name}: {PARTS[name].__doc__}", flush=True)
        uvloop.run(PARTS[name](model))
