import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from router.adapters.catalogue import Catalogue
from router.config.schema import Adapters
from router.core.errors import Code, SetupError
from tests.adapters.conftest import assert_same_maths, inline, refusal, spec_of, until
from tests.support.files import write_adapter

INLINE_GIB = 1048 / 2**30  # the files of one `inline()`


def sender(*args):
    command = [sys.executable, "-m", "tests.adapters.sender", *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2])


async def holds(catalogue, task_id, seed, tenant=""):
    weights, _ = await catalogue.triton_tensors(await catalogue.by_task_id(tenant, task_id))
    return (weights == inline(seed)[0]).all()


def count(folder):
    return len(list(folder.iterdir()))


async def test_calls_take_effect_in_their_order(start):
    catalogue = await start()
    calls = [call for s in range(5) for call in (catalogue.put_inline("", 1, *inline(s)), catalogue.by_task_id("", 1))]
    found = await asyncio.gather(*calls)
    assert found[::2] == found[1::2] and len(set(found)) == 5
    assert await holds(await start(), 1, 4)


async def test_a_version_lasts_until_its_caller_can_hold_it(start):
    catalogue = await start()

    async def request(seed):
        catalogue.hold(adapter := await catalogue.put_inline("", 1, *inline(seed)))
        return adapter

    adapters = await asyncio.gather(*map(request, [0, 1, 0, 2]))
    await catalogue.put_inline("", 2, *inline(3))
    assert all(Path(adapter.weights.folder).exists() for adapter in adapters)


async def test_a_cancelled_put_still_serves_those_behind_it(start):
    catalogue = await start()
    put = asyncio.create_task(catalogue.put_inline("", 1, *inline(0)))
    await asyncio.sleep(0)
    put.cancel()
    assert await holds(catalogue, 1, 0)


async def test_resending_writes_nothing_and_replacing_leaves_nothing(start, tmp_path):
    catalogue, store = await start(), tmp_path / "store"
    first = await catalogue.put_inline("", 1, *inline(0))
    before = sorted(store.glob("kept/*"))
    assert await catalogue.put_inline("", 1, *inline(0)) == first
    assert sorted(store.glob("kept/*")) == before
    await catalogue.put_inline("", 1, *inline(1))
    await until(lambda: [count(store / part) for part in ("kept", "snapshots", "staging")] == [1, 1, 0])
    assert store.stat().st_mode & 0o777 == 0o700


async def test_tenants_are_apart(start):
    catalogue = await start()
    await catalogue.put_inline("../a", 1, *inline(0))
    await refusal(catalogue.by_task_id("b", 1), Code.NOT_FOUND)
    await refusal(catalogue.by_name("task-1"), Code.NOT_FOUND)
    await catalogue.put_inline("b", 1, *inline(1))
    catalogue = await start()
    assert await holds(catalogue, 1, 0, "../a") and await holds(catalogue, 1, 1, "b")


async def test_the_limit_drops_the_inline_adapter_idle_longest_across_a_restart(start):
    catalogue = await start(store_limit_gib=3.5 * INLINE_GIB)
    for task_id in (1, 2, 3):
        await catalogue.put_inline("", task_id, *inline(task_id))
    await catalogue.by_task_id("", 1)
    catalogue = await start(store_limit_gib=3.5 * INLINE_GIB)
    await catalogue.put_inline("", 4, *inline(4))
    assert "LoRA task 2 not found in cache" in await refusal(catalogue.by_task_id("", 2), Code.NOT_FOUND)
    assert all([await holds(catalogue, task_id, task_id) for task_id in (1, 3, 4)])


async def test_a_dropped_id_does_not_turn_into_the_folder_of_that_number(start, root, model):
    write_adapter(root / "1", model, 0)
    catalogue = await start(store_limit_gib=1.5 * INLINE_GIB)
    for task_id in (1, 2):
        await catalogue.put_inline("", task_id, *inline(task_id))
    catalogue = await start()
    await refusal(catalogue.by_task_id("", 1), Code.NOT_FOUND)
    assert (await catalogue.by_task_id("other", 1)).name == "1"
    await catalogue.put_inline("", 1, *inline(1))
    assert await holds(catalogue, 1, 1)


async def test_snapshots_are_bounded_and_crowd_nothing_out(start, root, model, tmp_path):
    for seed in range(6):
        write_adapter(root / f"a{seed}", model, seed)
    catalogue = await start(store_limit_gib=16000 / 2**30)
    await catalogue.put_inline("", 1, *inline(0))
    catalogue.hold(held := await catalogue.by_name("a0"))
    for seed in (1, 2, 3, 4, 5, 1):
        assert_same_maths((await catalogue.by_name(f"a{seed}")).weights.folder, root / f"a{seed}")
    await until(lambda: count(tmp_path / "store/snapshots") == 2)
    assert Path(held.weights.folder).exists() and await holds(catalogue, 1, 0)


async def test_added_adapters_stay_until_removed(start, root, model, tmp_path):
    write_adapter(root / "taken", model, 0)
    source = write_adapter(tmp_path / "source", model, 1, use_rslora=True)
    catalogue = await start(store_limit_gib=8000 / 2**30)
    added = await catalogue.add("a", str(source))
    await refusal(catalogue.add("taken", str(source)), Code.ALREADY_EXISTS)
    await refusal(catalogue.add("../a", str(source)))
    await refusal(catalogue.add("a", str(tmp_path / "absent")))
    assert "store_limit_gib" in await refusal(catalogue.add("b", str(source)), Code.RESOURCE_EXHAUSTED)
    for task_id in range(3):
        await catalogue.put_inline("", task_id, *inline(task_id))
    shutil.rmtree(source)
    catalogue = await start()
    assert await catalogue.by_name("a") == added
    await catalogue.remove("a")
    await refusal(catalogue.remove("a"), Code.NOT_FOUND)
    assert (await start()).names() == ["taken"]


async def test_stored_weights_are_checked_against_the_model_of_today(start, model):
    await (await start()).put_inline("", 1, *inline(0, rank=8))
    text = await refusal((await start(spec_of(model, max_rank=4))).by_task_id("", 1), Code.NOT_FOUND)
    assert "not found in cache" in text and "low_rank" in text


async def test_a_store_is_refused_if_it_is_in_use_or_newer_or_not_one(start, tmp_path):
    store = tmp_path / "store"
    await (await start()).put_inline("", 1, *inline(0))
    with pytest.raises(SetupError, match="another router"):
        await Catalogue(Adapters(), store, None).open()
    (store / "format").write_text("2\n")
    with pytest.raises(SetupError, match="Upgrade"):
        await start()
    (store / "format").unlink()
    with pytest.raises(SetupError, match="holds other files"):
        await start()


@pytest.mark.parametrize("file_limit", [500, 1000])  # too small for the tensors; for their snapshot
async def test_a_failed_write_loses_nothing(start, model, tmp_path, file_limit):
    first = await start()
    await first.put_inline("", 1, *inline(0))
    first.close()
    with sender(tmp_path / "store", model, file_limit) as process:
        assert process.stdout.read().startswith("RESOURCE_EXHAUSTED")
    assert count(tmp_path / "store/staging") == 0
    assert await holds(await start(), 1, 0)


async def test_a_kill_in_mid_write_loses_nothing(start, model, tmp_path):
    store = tmp_path / "store"
    with sender(store, model) as process:
        lines = [process.stdout.readline() for _ in range(10)]
        while not count(store / "staging") and process.poll() is None:
            pass
        process.kill()
        last = int([*lines, *process.stdout][-1])
    catalogue = await start()
    for seed in (last - 2, last - 1, last):
        cut_short = seed + 3 == last + 1 and await holds(catalogue, seed % 3, last + 1)
        assert cut_short or await holds(catalogue, seed % 3, seed)
    await until(lambda: [count(store / part) for part in ("kept", "staging")] == [3, 0])
