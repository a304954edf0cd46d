"""One reload after another, as an operator makes them."""

import json
import os
import signal

import pytest

from tests.support.router import COMMAND, FAST, http, serving, sim, wait_for


def reload(router, models, **settings):
    """Not through the command, which takes long enough to start that it would hide a race."""
    router.write_config({"models": models, **settings})
    token = json.loads(next((router.folder / "state").glob("*/admin-*")).read_text())["token"]
    return http(f"{router.metrics_url}/admin/reload", {}, {"authorization": f"Bearer {token}"})


@pytest.fixture(scope="module")
def router(tiny_model):
    with serving({"tiny": sim(tiny_model)}) as router:
        yield router


def test_settings_that_cannot_start_never_reach_the_last_worker(router, tiny_model):
    survivor, bad = router.worker("tiny-1")["pid"], {"tiny": sim(tiny_model, engine_args=FAST | {"sped": 2})}
    for _ in range(2):  # the second reload tries the failed worker again
        before = router.worker("tiny-0")["restarts"]
        assert reload(router, bad).status == 200
        wait_for(lambda before=before: (w := router.worker("tiny-0"))["state"] == "failed" and w["restarts"] > before)
        assert router.worker("tiny-1")["pid"] == survivor and router.text()
    assert reload(router, {"tiny": sim(tiny_model)}).status == 200
    router.wait_ready()
    assert router.worker("tiny-1")["pid"] == survivor  # it never had other settings


def test_a_worker_can_be_added_while_its_namesake_is_still_ending(tiny_model, tmp_path):
    python = tmp_path / "python"  # slow to end, as a real engine is
    python.write_text(f'#!/bin/sh\ntrap "" TERM\nexec {COMMAND[0]} "$@"\n')
    python.chmod(0o755)
    with serving({"tiny": sim(tiny_model, python=str(python))}) as router:
        old = router.worker("tiny-1")["pid"]
        assert reload(router, {"tiny": sim(tiny_model, 1, python=str(python))}).status == 200
        wait_for(lambda: len(router.workers) == 1)
        wait_for(lambda: reload(router, {"tiny": sim(tiny_model, 2, python=str(python))}).status == 200)
        wait_for(lambda: (new := router.worker("tiny-1"))["state"] == "ready" and new["pid"] != old)


def test_a_worker_that_was_drained_and_removed_comes_back_ready(router, tiny_model):
    router.cli("drain", "tiny-1")
    assert reload(router, {"tiny": sim(tiny_model, 1)}).status == 200
    wait_for(lambda: len(router.workers) == 1)
    wait_for(lambda: reload(router, {"tiny": sim(tiny_model, 2)}).status == 200)
    wait_for(lambda: router.worker("tiny-1")["state"] != "starting")
    assert router.worker("tiny-1")["state"] == "ready"


def test_revoking_the_last_key_does_not_let_everyone_in(tiny_model):
    models = {"tiny": sim(tiny_model, 1)}
    with serving(models, keys=[{"key": "the-only-key", "tenant": "a"}]) as router:
        refusal = reload(router, models, keys=[])
        assert refusal.status == 400 and "last key" in refusal.json["error"]
        assert router.generate().status == 401


def test_a_config_that_the_options_do_not_fit_is_refused(tiny_model, tmp_path):
    (tmp_path / "c.yaml").write_text(json.dumps({"models": {"a": sim(tiny_model)}}))
    with serving(arguments=["--config", tmp_path / "c.yaml", "--replicas", 1]) as router:
        (tmp_path / "c.yaml").write_text(json.dumps({"models": {"a": sim(tiny_model), "b": sim(tiny_model)}}))
        assert "--replicas is for one model" in router.cli("reload", check=False).stderr


def test_a_new_stall_limit_takes_effect(router, tiny_model):
    old = {worker["pid"] for worker in router.workers}
    assert reload(router, {"tiny": sim(tiny_model, stall_s=1.5)}).status == 200
    wait_for(lambda: all(worker["state"] == "ready" and worker["pid"] not in old for worker in router.workers))
    os.kill(router.workers[0]["pid"], signal.SIGSTOP)
    wait_for(lambda: "silent for 1.5 s" in router.log)
