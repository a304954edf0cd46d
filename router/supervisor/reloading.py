"""What a reload may change."""

from router.config.schema import Config
from router.core.errors import SetupError
from router.plan import Plan
from router.supervisor.launch import check_launchers
from router.supervisor.planning import make_plan

# Old and new workers share a queue while they change over, so they must agree on these.
_FIXED = ("engine", "model", "tokenizer", "trust_remote_code", "adapters", "tensor_parallel", "pipeline_parallel")
# An existing server is not replaced, so nothing would make these take effect.
_FIXED_FOR_SERVERS = ("max_batch_size", "kv_cache_tokens", "server", "api_key", "stall_s", "prefill_stall_s")


def plan_reload(config: Config, running: Plan) -> Plan:
    for section in ("listen", "tls", "log"):
        if getattr(config, section) != getattr(running.config, section):
            raise SetupError(f"`{section}` cannot change while serving; stop the router and start it again")
    if running.config.keys and not config.keys:
        raise SetupError("removing the last key would let everyone in. Put another in its place, or restart the router")
    for name in config.models.keys() & running.config.models.keys():
        old, new = running.config.models[name], config.models[name]
        for key in _FIXED + (() if old.model else _FIXED_FOR_SERVERS):
            if getattr(old, key) != getattr(new, key):
                raise SetupError(
                    f"models.{name}.{key} cannot change while the model is served. "
                    "Add it under a new name and move its aliases, or stop the router and start it again"
                )
    plan = make_plan(config, running)
    placed = {worker.id: worker.gpus for model in running.models for worker in model.workers}
    for worker in (worker for model in plan.models for worker in model.workers):
        if placed.get(worker.id, worker.gpus) != worker.gpus:
            raise SetupError(
                f"{worker.id} cannot move from GPUs {placed[worker.id]} to {worker.gpus} while it is served"
            )
    check_launchers(plan)
    return plan
