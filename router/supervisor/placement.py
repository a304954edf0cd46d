"""Decides which GPUs each worker gets. Pure: no NVML, and no memory sizes beyond which GPU is emptier."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations, cycle, islice

from router.config.schema import Model
from router.core.errors import SetupError
from router.plan import Gpu

CPU_REPLICAS = 2
MOST_REPLICAS = 1024

Group = list[Gpu]  # one worker's GPUs, in rank order; empty on the CPU


@dataclass
class Demand:
    """What one model asks for. `place` fills in `groups`, one for each worker."""

    name: str
    settings: Model
    ranks: int
    groups: list[Group] = field(default_factory=list)  # to begin with, those of the workers that stay
    notes: list[str] = field(default_factory=list)

    def refuse(self, reason: str) -> SetupError:
        return SetupError(f"models.{self.name}: {reason}")


def labels(gpus: list[Gpu]) -> str:
    return ",".join(gpu.label for gpu in gpus)


def has_nvlink(group: Group) -> bool:
    return len(group) > 1 and not _unlinked_pairs(group)


def place(demands: list[Demand], gpus: list[Gpu]) -> None:
    dealt = []
    for demand in demands:
        if (demand.settings.replicas or 0) > MOST_REPLICAS:
            raise demand.refuse(f"`replicas` is {demand.settings.replicas}; the most on one host is {MOST_REPLICAS}")
        if demand.settings.gpus:
            demand.groups = _written_groups(demand, gpus)
        elif demand.settings.gpus is None and gpus:
            demand.groups = [group for n, group in enumerate(demand.groups) if group not in demand.groups[:n]]
            dealt.append(demand)
        else:
            demand.groups = [[] for _ in range(demand.settings.replicas or CPU_REPLICAS)]
    for demand in demands:
        demand.groups = demand.groups[: demand.settings.replicas]
    # Models take turns, so that the first does not leave the others without a GPU.
    real = [demand for demand in demands if not _is_guest(demand)]
    turns = dealt
    while turns:
        turns = [d for d in turns if _take_group(d, [d] if _is_guest(d) else real, gpus)]
    for demand in dealt:
        if not demand.groups:
            raise demand.refuse(_why_no_group(demand, gpus))
        demand.groups.sort(key=lambda group: group[0].index)
    for demand in demands:
        demand.groups = list(islice(cycle(demand.groups), demand.settings.replicas or len(demand.groups)))
    _refuse_overlaps(real)


def _is_guest(demand: Demand) -> bool:
    """`sim` takes nothing on a GPU, so unless it names its GPUs it keeps no other model off them."""
    return demand.settings.engine == "sim" and not demand.settings.gpus


def _written_groups(demand: Demand, gpus: list[Gpu]) -> list[Group]:
    """The `gpus` list, cut into groups in the order that it is written."""
    numbers, chosen = demand.settings.gpus or [], []
    if not gpus and demand.settings.engine == "sim":
        gpus = [Gpu(index=number, uuid=str(number)) for number in set(numbers)]
    for number in numbers:
        if not (named := [gpu for gpu in gpus if gpu.index == number]):
            visible = f"the visible ones are {labels(gpus)}" if gpus else "no GPU is visible"
            raise demand.refuse(
                f"`gpus` names GPU {number}, but {visible}. Use nvidia-smi's numbers, within CUDA_VISIBLE_DEVICES"
            )
        chosen += named
    if demand.ranks > 1 and any(gpu.mig is not None for gpu in chosen):
        raise demand.refuse(_NO_MIG_GROUPS)
    if len(chosen) % demand.ranks:
        raise demand.refuse(
            f"`gpus` lists {len(chosen)}, but each worker takes {demand.ranks} "
            f"(`tensor_parallel` x `pipeline_parallel`); list a multiple of {demand.ranks}"
        )
    groups = [chosen[start : start + demand.ranks] for start in range(0, len(chosen), demand.ranks)]
    for group in groups:
        if len({gpu.uuid for gpu in group}) < len(group):
            raise demand.refuse(f"`gpus` makes the group {labels(group)}, but each rank needs a GPU of its own")
    better = _best_group([gpu for gpu in gpus if gpu in chosen], demand.ranks, Counter())
    if has_nvlink(better) and not any(has_nvlink(group) for group in groups):
        demand.notes.append(
            f"`gpus` is grouped in the order written, which misses the NVLink between GPUs {labels(better)}. "
            "Put linked GPUs next to each other, or leave `gpus` out."
        )
    return groups


def _take_group(demand: Demand, rivals: list[Demand], gpus: list[Gpu]) -> bool:
    if len(demand.groups) == demand.settings.replicas:
        return False
    load = Counter(gpu.uuid for rival in rivals for group in rival.groups for gpu in group)
    closed = [rival for rival in rivals if rival is demand or not (_has_budget(demand) and _has_budget(rival))]
    taken = {gpu.uuid for rival in closed for group in rival.groups for gpu in group}
    spare = [gpu for gpu in gpus if gpu.uuid not in taken and (gpu.mig is None or demand.ranks == 1)]
    if len(spare) < demand.ranks:
        return False
    demand.groups.append(_best_group(spare, demand.ranks, load))
    return True


def _best_group(gpus: list[Gpu], size: int, load: Counter[str]) -> Group:
    """Grows a group from each GPU in turn, and takes the best."""

    def cost(group: Group) -> tuple[int, ...]:
        return (
            _unlinked_pairs(group),
            len({gpu.name for gpu in group}),
            sum(load[gpu.uuid] for gpu in group),
            max(10 * (gpu.total_bytes - gpu.free_bytes) // max(gpu.total_bytes, 1) for gpu in group),  # in tenths
            sum(a.distance.get(b.index, 0) for a, b in combinations(group, 2)),
        )

    def grow(group: Group) -> Group:
        while len(group) < size:
            group = min(([*group, gpu] for gpu in gpus if gpu not in group), key=cost)
        return sorted(group, key=lambda gpu: gpu.index)

    return min((grow([gpu]) for gpu in gpus), key=cost)


def _unlinked_pairs(group: Group) -> int:
    return sum(b.index not in a.nvlink for a, b in combinations(group, 2))


def _has_budget(demand: Demand) -> bool:
    return demand.settings.gpu_memory_gib is not None


_NO_MIG_GROUPS = (
    "MIG devices cannot form a group; leave `tensor_parallel` and `pipeline_parallel` at 1, or turn MIG off"
)


def _why_no_group(demand: Demand, gpus: list[Gpu]) -> str:
    whole = [gpu for gpu in gpus if gpu.mig is None]
    if demand.ranks > 1 and len(whole) < min(demand.ranks, len(gpus)):
        return _NO_MIG_GROUPS
    if len(gpus) < demand.ranks:
        return (
            f"each worker takes {demand.ranks} GPUs (`tensor_parallel` x `pipeline_parallel`), "
            f"but the visible ones are {labels(gpus)}"
        )
    return (
        "other models leave it no GPU. Divide the GPUs with `gpus` or `replicas`, "
        "or set `gpu_memory_gib` on every model that is to share one"
    )


def _refuse_overlaps(demands: list[Demand]) -> None:
    for gpu in {gpu.uuid: gpu for demand in demands for group in demand.groups for gpu in group}.values():
        users = [(demand, group) for demand in demands for group in demand.groups if gpu in group]
        if len(users) == 1 or all(_has_budget(demand) for demand, _ in users):
            continue
        first, home = users[0]
        for demand, group in users[1:]:
            if demand is not first:
                raise demand.refuse(
                    f"GPU {gpu.label} is also given to the model {first.name!r}. "
                    "Give them different `gpus`, or set `gpu_memory_gib` on both"
                )
            if group != home:
                raise demand.refuse(
                    f"the groups {labels(home)} and {labels(group)} overlap on GPU {gpu.label}. "
                    "Change `gpus`, or set `gpu_memory_gib`"
                )
        if first.settings.command:
            raise first.refuse(
                f"{len(users)} servers would share GPU {gpu.label}, and the first may take all its memory. "
                "Lower `replicas`, or limit the memory in `command` and state that limit in `gpu_memory_gib`"
            )
