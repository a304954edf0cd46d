"""How large a worker's adapter slots are, and how many it gets: from the catalogue, and from the memory there is."""

from bisect import bisect_right
from collections.abc import Callable
from math import ceil
from statistics import median_low

from msgspec.structs import replace

from router.config.schema import Adapters, Model
from router.core.messages import slots_for
from router.model.shape import TRTLLM_MODULES
from router.plan import EngineSpec, Slots
from router.supervisor.engine_args import read_engine_args
from router.supervisor.footprint import AdapterFootprint
from router.supervisor.installed import Library

USUAL_RANK = 16  # this and the next describe a catalogue that is still empty
USUAL_ADAPTERS = 200
ENOUGH_SLOTS = 48  # with these, few requests wait for a slot
MOST_GPU_SLOTS = 128
HOST_SLOTS_PER_GPU_SLOT = 4
SPARE_RANKS = 16 * USUAL_RANK  # room for adapters that are added later

# Shares of the GPU memory that the weights and the runtime leave.
SLOTS_SHARE = 0.08
ENOUGH_SLOTS_SHARE = 0.125  # where the first buys fewer than ENOUGH_SLOTS
LIFETIME_SHARE = 0.3
# Shares of a worker's part of the host's free memory.
NEEDED_HOST_SHARE = 0.75  # for the GPU slots' copies, and for a lifetime that holds the catalogue
SPARE_HOST_SHARE = 0.25  # for more than that


def asked_adapters(settings: Model) -> Adapters:
    """The `adapters` section, with the sizes that the user gave in TensorRT-LLM's own `lora_config`."""
    asked, lora = settings.adapters or Adapters(), read_engine_args(settings).lora_config
    if not lora:
        return asked
    return replace(
        asked,
        gpu_slots=lora.max_loras or asked.gpu_slots,
        host_slots=lora.max_cpu_loras or asked.host_slots,
        max_rank=asked.max_rank or lora.max_lora_rank,
        modules=asked.modules
        or [ours for ours, theirs in TRTLLM_MODULES.items() if theirs in lora.lora_target_modules],
    )


class Catalogue:
    """The ranks of the adapters that can be served."""

    def __init__(self, ranks: list[int], max_rank: int) -> None:
        self.ranks = [rank for rank in ranks if rank <= max_rank]
        self.typical = min(max_rank, _round_up(median_low(self.ranks or [USUAL_RANK])))
        self.largest = min(max_rank, _round_up(max(self.ranks, default=max_rank)))

    def slots(self, slot_rank: int) -> int:
        return sum(slots_for(rank, slot_rank) for rank in self.ranks)

    def expected_slots(self, slot_rank: int) -> int:
        """Adapters that come inline make an empty catalogue no small one."""
        return self.slots(slot_rank) or USUAL_ADAPTERS * slots_for(self.typical, slot_rank)


def _round_up(rank: int) -> int:
    return ceil(rank / 8) * 8  # the rank of one of TensorRT-LLM's pages


def _counts_adapters(asked: Adapters) -> bool:
    """The user counts in adapters, whatever their rank."""
    return bool(asked.gpu_slots or asked.host_slots or asked.lifetime)


def default_slots(asked: Adapters, ranks: list[int], max_rank: int, modules: list[str], cuda_graphs: bool) -> Slots:
    """With the counts that hold where no memory plan sizes them."""
    catalogue = Catalogue(ranks, max_rank)
    if _counts_adapters(asked) or (cuda_graphs and asked.max_rank):
        rank = max_rank
    else:
        rank = catalogue.largest if cuda_graphs else catalogue.typical
    usual = ceil(max(ENOUGH_SLOTS * USUAL_RANK, max_rank) / rank)
    gpu = asked.gpu_slots or min(usual, asked.host_slots or usual)
    host = asked.host_slots or HOST_SLOTS_PER_GPU_SLOT * gpu
    slots = Slots(gpu=gpu, host=host, rank=rank, max_rank=max_rank, modules=modules, lifetime=asked.lifetime)
    # The copies that an engine never frees are as large as each adapter is, however wide the slots are.
    return slots if asked.lifetime or rank == catalogue.typical else replace(slots, lifetime_rank=catalogue.typical)


class SlotSizer:
    """Counts one model's slots. The GPU's come first, then the lifetime, and the host's get what is left."""

    def __init__(self, spec: EngineSpec, slots: Slots, settings: Model, library: Library, ranks: list[int]) -> None:
        self._spec, self._slots, self._library = spec, slots, library
        self._asked, self._cache = asked_adapters(settings), read_engine_args(settings).peft_cache_config
        self._catalogue = Catalogue(ranks, slots.max_rank)
        self._bytes = AdapterFootprint(spec, slots, library)
        self._spare = max(slots.largest, SPARE_RANKS // slots.rank)
        self._lifetime_rank = slots.lifetime_rank or slots.rank

    def size(self, gpu_bytes: int, host_bytes: int, workers: int) -> Slots:
        asked = self._asked
        gpu = asked.gpu_slots or self._gpu_slots(gpu_bytes, host_bytes)
        lifetime = asked.lifetime
        if self._library.keeps_host_copies and not lifetime:
            lifetime = self._lifetime(gpu, gpu_bytes, host_bytes, workers)
        host = asked.host_slots or self._host_slots(gpu, lifetime, host_bytes)
        return replace(self._slots, gpu=gpu, host=host, lifetime=lifetime)

    def _gpu_slots(self, gpu_bytes: int, host_bytes: int) -> int:
        asked, pool, largest = self._asked, self._bytes.gpu_pool, self._slots.largest
        if share := self._cache.device_cache_percent:
            count = _most(pool, share * gpu_bytes)
        else:
            enough = min(ENOUGH_SLOTS, _most(pool, ENOUGH_SLOTS_SHARE * gpu_bytes))
            useful = self._catalogue.expected_slots(self._slots.rank) + self._spare
            count = min(useful, max(enough, _most(pool, SLOTS_SHARE * gpu_bytes)))
        count = _most(pool, pool(max(count, largest)))  # a pool grows in steps, so the last may hold a few more
        in_ram = _most(lambda n: self._bytes.host(n, n + largest), NEEDED_HOST_SHARE * host_bytes)
        limits = (
            MOST_GPU_SLOTS,
            self._spec.max_batch_size * largest,
            asked.host_slots or in_ram,
            asked.lifetime or count,
        )
        return max(largest, min(count, *limits))

    def _lifetime(self, gpu: int, gpu_bytes: int, host_bytes: int, workers: int) -> int:
        def in_ram(share: float) -> int:
            return _most(lambda n: self._bytes.host(self._asked.host_slots or gpu, n), share * host_bytes)

        def with_spare(count: int) -> int:
            return max(count, gpu) + 2 * max(largest, SPARE_RANKS // rank)  # every new version of an adapter counts too

        rank = self._lifetime_rank
        largest = slots_for(self._slots.max_rank, rank)
        known, expected = self._catalogue.slots(rank), self._catalogue.expected_slots(rank)
        # The workers divide a catalogue among them, and twice a worker's part allows for the popular adapters.
        part = min(1, 2 / workers)
        needed = min(with_spare(ceil(known * part)), in_ram(NEEDED_HOST_SHARE))
        if self._library.keeps_gpu_copies:
            count = max(needed, min(with_spare(ceil(expected * part)), in_ram(SPARE_HOST_SHARE)))
            count = min(count, _most(self._bytes.gpu_copies, LIFETIME_SHARE * gpu_bytes))
        else:  # it costs no KV cache, so it is made long
            count = max(needed, min(with_spare(2 * max(known, USUAL_ADAPTERS)), in_ram(SPARE_HOST_SHARE)))
        return max(count, gpu + largest)

    def _host_slots(self, gpu: int, lifetime: int | None, host_bytes: int) -> int:
        if size := self._cache.host_cache_size:
            wanted = _most(self._bytes.host_pool, size)
        else:
            wanted = min(HOST_SLOTS_PER_GPU_SLOT * gpu, self._catalogue.expected_slots(self._slots.rank) + self._spare)
        in_ram = _most(lambda n: self._bytes.host(n, lifetime), SPARE_HOST_SHARE * host_bytes)
        return max(gpu, min(wanted, in_ram, lifetime or wanted))

    def notes(self, slots: Slots, spare_kv_bytes: int, workers: int) -> list[str]:
        """What the user could do about too few slots. More would come out of `spare_kv_bytes`."""
        catalogue, pool, notes = self._catalogue, self._bytes.gpu_pool, []
        count, needed = len(catalogue.ranks), catalogue.slots(slots.rank)
        counted = _counts_adapters(self._asked)
        if count and slots.rank >= 2 * catalogue.typical and slots.gpu < count:
            large = sum(rank > catalogue.typical for rank in catalogue.ranks)
            if counted:
                why = "`gpu_slots`, `host_slots` or `lifetime` is set. Leave them out to get more, smaller slots"
            elif self._asked.max_rank:
                why = "CUDA graphs need slots of one size, and that is `adapters.max_rank`. Leave it out to get more"
            else:
                why = f"CUDA graphs need slots of one size. Serve the larger ones ({large}) as another model"
            notes.append(f"Most adapters have rank {catalogue.typical} or less, but a slot holds {slots.rank}: {why}.")
        elif not (count or counted or self._asked.max_rank) and slots.rank > catalogue.typical:
            notes.append(
                f"With no adapters yet, each of the {slots.gpu} slots holds rank {slots.rank}, as CUDA graphs need "
                "slots of one size. Set `adapters.max_rank` to the highest that you will serve to get more."
            )
        elif self._asked.gpu_slots and needed >= 2 * slots.gpu * workers:
            most = _most(pool, pool(slots.gpu) + spare_kv_bytes)
            if (most := min(most, self._spec.max_batch_size, slots.lifetime or most, needed)) > slots.gpu:
                notes.append(
                    f"{count} adapters compete for {slots.gpu * workers} GPU slots. There is memory for "
                    f"`adapters.gpu_slots: {most}`, taken from the KV cache."
                )
        if slots.lifetime and (needed := catalogue.slots(self._lifetime_rank)) > slots.lifetime * workers:
            cure = "Raise `adapters.lifetime`" if self._asked.lifetime else "More workers or more memory would help"
            notes.append(
                f"The {count} adapters take {needed} slots, and a worker is replaced before it has loaded more than "
                f"{slots.lifetime} in all. {cure}."
            )
        return notes


def _most(size_bytes: Callable[[int], int], room_bytes: float) -> int:
    """The highest count that fits."""
    return bisect_right(range(1, 2**16), room_bytes, key=size_bytes)
