import asyncio
import os
import shutil
from pathlib import Path

import pytest

from router.adapters import directory, folders
from router.core.errors import Code, SetupError
from router.model import files
from tests.adapters.conftest import assert_same_maths, refusal, until
from tests.support.files import write_adapter


def version(catalogue):
    return catalogue.describe()[0].version


async def scans(monkeypatch, count):
    looks, stamp = [], folders.stamp
    monkeypatch.setattr(folders, "stamp", lambda folder: looks.append(folder) or stamp(folder))
    await until(lambda: len(looks) >= count)


async def test_nothing_is_read_or_written_until_first_use_and_then_lookups_never_suspend(start, root, model, tmp_path):
    write_adapter(root / "7", model, 0)
    catalogue = await start()
    assert catalogue.names() == ["7"] and version(catalogue) is None and not (tmp_path / "store").exists()
    adapter = await catalogue.by_name("7")
    assert 0 <= adapter.weights.id < 2**63
    for lookup in (catalogue.by_name("7"), catalogue.by_task_id("", 7)):
        with pytest.raises(StopIteration) as done:
            lookup.send(None)
        assert done.value.value == adapter
    assert await (await start()).by_name("7") == adapter


async def test_folders_come_and_go(start, root, model):
    catalogue = await start()
    write_adapter(root / "a", model, 0)
    adapter = await catalogue.by_name("a")
    write_adapter(root / "b", model, 1)
    await until(lambda: "b" in catalogue)
    shutil.rmtree(root / "a")
    await until(lambda: not Path(adapter.weights.folder).exists())
    assert catalogue.names() == ["b"]
    await refusal(catalogue.by_name("a"), Code.NOT_FOUND)


@pytest.mark.parametrize("change", [{"seed": 1}, {"seed": 0, "lora_alpha": 3}])
async def test_a_held_version_outlives_its_replacement(start, root, model, tmp_path, change):
    shutil.copytree(write_adapter(root / "a", model, 0), tmp_path / "old")
    catalogue = await start()
    catalogue.hold(old := await catalogue.by_name("a"))
    write_adapter(root / "a", model, **change)
    await until(lambda: version(catalogue) not in (old.key, None))
    new = await catalogue.by_name("a")
    assert new.weights.id != old.weights.id
    assert_same_maths(new.weights.folder, root / "a")
    assert_same_maths(old.weights.folder, tmp_path / "old")
    catalogue.release(old)
    await until(lambda: not Path(old.weights.folder).exists())


async def test_a_half_copied_replacement_leaves_the_old_version_until_it_stalls(start, root, model, monkeypatch):
    write_adapter(root / "a", model, 0)
    catalogue = await start()
    old = await catalogue.by_name("a")
    os.truncate(write_adapter(root / "a", model, 1) / "adapter_model.safetensors", 3000)
    await until(lambda: "truncated" in (catalogue.describe()[0].error or ""))
    assert await catalogue.by_name("a") == old
    monkeypatch.setattr(directory, "STALLED_S", 0)
    await until(lambda: version(catalogue) is None)
    assert "truncated" in await refusal(catalogue.by_name("a"))
    write_adapter(root / "a", model, 1)
    assert_same_maths((await catalogue.by_name("a")).weights.folder, root / "a")
    assert catalogue.describe()[0].error is None


async def test_a_broken_replacement_is_an_error_not_the_old_version(start, root, model):
    write_adapter(root / "a", model, 0)
    catalogue = await start()
    await catalogue.by_name("a")
    write_adapter(root / "a", model, 1, use_dora=True)
    await until(lambda: version(catalogue) is None)
    assert "use_dora" in await refusal(catalogue.by_name("a"))


@pytest.mark.parametrize("order", [folders.PEFT, folders.PEFT[::-1]])
async def test_new_weights_are_not_paired_with_an_old_config(start, root, model, tmp_path, monkeypatch, order):
    write_adapter(root / "a", model, 0)
    new = write_adapter(tmp_path / "new", model, 1, lora_alpha=1)
    catalogue = await start()
    old = await catalogue.by_name("a")
    monkeypatch.setattr(folders, "LONE_SETTLE_S", 100)
    shutil.copy(new / order[0], root / "a")
    await scans(monkeypatch, 8)
    assert await catalogue.by_name("a") == old
    shutil.copy(new / order[1], root / "a")
    await until(lambda: version(catalogue) != old.key)
    assert_same_maths((await catalogue.by_name("a")).weights.folder, new)


async def test_files_that_change_during_the_copy_are_refused(start, root, model, monkeypatch):
    write_adapter(root / "a", model, 0)
    copy = shutil.copyfileobj
    monkeypatch.setattr(shutil, "copyfileobj", lambda *args: (copy(*args), write_adapter(root / "a", model, 1)))
    assert "still being written" in await refusal((await start()).by_name("a"))


async def test_names_stay_inside_the_folder(start, root, model, tmp_path, monkeypatch):
    outside = write_adapter(tmp_path / "outside", model, 0)
    (root / "link").symlink_to(outside)
    (root / "loop").symlink_to(root / "loop")
    (weights := write_adapter(root / "file", model, 0) / "adapter_model.safetensors").unlink()
    weights.symlink_to(outside / weights.name)
    monkeypatch.setattr(files, "snapshot_download", lambda *_, **__: pytest.fail("a download"))
    catalogue = await start()
    for name in (str(outside), "../outside", "..", ".", "", "a\0", "\ud800", "x" * 5000, "org/repo", "loop"):
        await refusal(catalogue.by_name(name), Code.NOT_FOUND)
    for name in ("link", "file"):
        assert "leads out" in await refusal(catalogue.by_name(name))


async def test_a_kubernetes_volume_is_swapped_by_its_link(start, root, model):
    for seed in (0, 1):
        write_adapter(root / f"..{seed}/a", model, seed)
    (root / "..data").symlink_to("..0")
    (root / "a").symlink_to("..data/a")
    catalogue = await start()
    old = await catalogue.by_name("a")
    (root / "..new").symlink_to("..1")
    (root / "..new").rename(root / "..data")
    await until(lambda: version(catalogue) != old.key)
    assert catalogue.names() == ["a"]
    assert_same_maths((await catalogue.by_name("a")).weights.folder, root / "..1/a")


async def test_one_client_giving_up_does_not_fail_the_others(start, root, model):
    write_adapter(root / "a", model, 0)
    catalogue = await start()
    first, second = (asyncio.create_task(catalogue.by_name("a")) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    assert_same_maths((await second).weights.folder, root / "a")


async def test_hub_names_and_bad_settings(start, model, tmp_path, monkeypatch):
    cached = write_adapter(tmp_path / "cache", model, 0)
    monkeypatch.setattr(files, "snapshot_download", lambda *_, **__: str(cached))
    catalogue = await start(hub={"h": "org/repo"})
    assert_same_maths((await catalogue.by_name("h")).weights.folder, cached)
    assert "adapters.hub" in await refusal(catalogue.remove("h"))
    (cached / "adapter_model.safetensors").unlink()
    with pytest.raises(SetupError, match="pickle"):
        await start(hub={"h": "org/repo"})
    with pytest.raises(SetupError, match=r"adapters\.dir"):
        await start(dir=str(tmp_path / "absent"))
