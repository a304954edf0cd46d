import json

import pytest
from click.testing import CliRunner

from router.cli.simulate import simulate
from tests.simulation.test_traces import AZURE


def run(arguments):
    return CliRunner().invoke(simulate, arguments.split())


def test_it_says_how_many_gpus_and_slots_and_draws_them(tmp_path):
    result = run(f"--adapters 40 --rate 6 --seconds 15 --gpus 1 --slots 2,32 --plot {tmp_path}/plot.svg")
    text = " ".join(result.output.split())
    assert "Simulated" in text and "is 1 GPU with 32 slots each. More slots help most" in text
    assert "cost, 32 slots" in (tmp_path / "plot.svg").read_text()


def test_json_compares_policies_on_a_trace(tmp_path):
    (tmp_path / "trace.csv").write_text(AZURE)
    report = json.loads(run(f"{tmp_path}/trace.csv --gpus 1 --policy cost,round_robin --json").output)
    assert report["simulated"]
    assert [(row["policy"], row["met"]) for row in report["results"]] == [("cost", 1), ("round_robin", 1)]


def test_capacity_grows_with_gpus():
    result = run("--gpus 1,2 --rate 4 --seconds 8 --max-batch-size 2 --output-tokens 40 --capacity --json")
    one, two = (row["capacity"] for row in json.loads(result.output)["results"])
    assert 0 < 1.5 * one < two


@pytest.mark.parametrize("arguments", ["--gpus 1,x", "--rate nan", "--rate 1e6", "--model m", f"{__file__} --skew 2"])
def test_bad_options_are_named(arguments):
    result = run(arguments)
    assert result.exit_code == 2 and arguments.split()[-2] in result.output
