import json
from pathlib import Path

from click.testing import CliRunner
from rich.console import Console

from router.cli import serving
from router.cli.plan_view import show_plan
from router.cli.serve import check
from tests.planning.models import plan_models


def test_the_tables_fit_80_columns_and_show_names_as_they_are(gpus, llama):
    gpus(nvlink=[(0, 1)])
    ours = {"model": llama, "tensor_parallel": 2, "replicas": 2, "adapters": {}}
    plan = plan_models(**{"[/red]llama": ours, "far": {"engine": "openai", "urls": ["http://me:secret@a:9000"]}})
    console = Console(width=80, record=True)
    show_plan(plan, console)
    text = console.export_text()
    rows = [line.split() for line in text.splitlines()]
    assert ["[/red]llama-0", "trtllm", "GPU", "0,1", "(NVLink)", "256", "8,192"] in [row[:7] for row in rows]
    assert any(row[:2] == ["[/red]llama-1", "8.0"] and row[-2] == "80.0" for row in rows)
    assert "Note: [/red]llama: Groups without NVLink" in text
    assert "http://a:9000" in text
    assert "secret" not in text
    assert "…" not in text
    assert ["[/red]llama-0", "16", "64"] in [row[:1] + row[4:] for row in rows]
    assert "Host memory (GiB for each worker; 2048.0 of 2048.0 free)" in text


def test_check_prints_json_alone_and_no_secret(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "set_up_logging", lambda _: None)
    models = {
        "ours": {"model": llama, "gpus": [0], "adapters": {}, "host_kv_cache_gib": 2, "env": {"HF_TOKEN": "secret"}},
        "far": {"engine": "openai", "urls": ["http://me:secret@a:9000/v1?key=secret"], "api_key": "secret"},
        "near": {"engine": "openai", "gpus": [1], "command": "env --port {port} --api-key secret"},
    }
    (tmp_path / "config.yaml").write_text(json.dumps({"models": models, "keys": [{"key": "a-secret", "tenant": "t"}]}))
    printed = CliRunner().invoke(check, ["--json", "--config", str(tmp_path / "config.yaml")]).stdout
    assert "secret" not in printed
    plan = json.loads(printed)
    ours, far, near = (model["workers"][0] for model in plan["models"])
    assert (ours["host_kv_cache_tokens"], ours["slots"]["rank"], ours["memory"]["host_kv_cache_bytes"]) == (
        16384,
        16,
        2**31,
    )
    assert (far["url"], far["memory"], near["gpus"]) == ("http://a:9000/v1", None, [1])
    assert ours.keys() == far.keys() == near.keys()
    docs = (Path(__file__).parents[2] / "docs/gpus.md").read_text()
    keys = [*plan, *plan["host"], *plan["gpus"][0], *plan["models"][0], *ours, *ours["slots"], *ours["memory"]]
    assert [key for key in keys if f"`{key}`" not in docs] == []
