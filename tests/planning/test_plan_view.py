from rich.console import Console

from router.cli.plan_view import show_plan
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
    assert any(row[:2] == ["[/red]llama-1", "8.0"] and row[-2] == "78.4" for row in rows)
    assert "Note: [/red]llama: Groups without NVLink" in text
    assert "http://a:9000" in text
    assert "secret" not in text
    assert "…" not in text
