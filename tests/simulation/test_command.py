import json

import pytest
from click.testing import CliRunner

from router.cli.simulate import simulate
from tests.simulation.test_traces import AZURE, SESSIONS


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


def test_it_says_how_many_agents_a_host_can_serve(tmp_path):
    (tmp_path / "sessions").write_text(SESSIONS)
    options = f"{tmp_path}/sessions --agents 2 --max-gap-s 0 --seconds 4 --gpus 1 --speed 0.1 --output-token-s 0.1"
    report = json.loads(run(f"{options} --capacity --json").output)
    [row] = report["results"]
    assert row["agents"] == 2 and row["turns_per_minute"] > 0
    assert f"1 GPU can serve {row['capacity']} agent" in report["verdict"]


@pytest.mark.parametrize(
    ("load", "said", "plotted"),
    [
        ("--agents 3 --gap-s 1 --turns 4 --seconds 8", "holds 3 agents is 1 GPU", "within the targets"),
        ("--batch 30", "On 1 GPU, a batch of 30 takes", "Turns a minute"),
    ],
)
def test_generated_traffic_comes_in_a_closed_loop_or_a_batch(tmp_path, load, said, plotted):
    output = run(f"{load} --gpus 1 --policy cost,sticky --plot {tmp_path}/plot.svg").output
    assert "Turns a" in output and "sticky" in output and said in output
    assert plotted in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("trace", "arguments"),
    [
        (SESSIONS, "--rate 3"),
        (SESSIONS, "--batch 3"),
        (SESSIONS, "--gap-s 3"),
        (AZURE, "--agents 3"),
        (AZURE, "--max-gap-s 3"),
        (AZURE, "--seed 3"),
        ("", "--gap-s 3"),
        ("", "--rate 3 --agents 3"),
        ("", "--capacity --batch 3"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, trace, arguments):
    (tmp_path / "trace").write_text(trace)
    result = run(f"{tmp_path}/trace {arguments}" if trace else arguments)
    assert result.exit_code == 2 and f"Error: {arguments.split()[0]} " in result.output
