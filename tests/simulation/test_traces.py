import json
from itertools import islice

import pytest

from router.core.errors import SetupError
from router.simulation.agents import Session, Turn
from router.simulation.traces import read_trace

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:48,396,109\n"
SESSIONS = '{"system":128,"turns":[[640,20,0,0],[1000,0,576,3.5],[3000,30,960,90]]}\n{"turns":[[700,10,0,0]]}\n'


@pytest.fixture
def read(tmp_path):
    def read(text, model=None):
        (tmp_path / "trace").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_trace(tmp_path / "trace", model)

    return read


def shapes(trace):
    return [
        (one.at_s, one.prompt_tokens, one.output_tokens) for one in islice(trace.at(trace.rate), len(trace.arrivals))
    ]


def logged(*changes):
    row = {"model": "m", "prompt_tokens": 70, "max_tokens": 50, "output_tokens": 9, "outcome": "ok", "other": 1}
    return "\n".join(json.dumps({**row, **change}) for change in changes)


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n\r\n"),
        AZURE.replace(",", ";") + ";;\n",
        "An export\n" + AZURE.replace(",", ", "),
        AZURE.replace(":48", ":48+00:00"),
    ],
)
def test_azure_as_people_save_it(read, text):
    assert shapes(read(text)) == [(0, 374, 44), (1.5, 396, 109)]


def test_mooncake_keeps_shared_prefixes_but_not_from_one_lap_to_the_next(read):
    rows = [{"timestamp": 500 * n, "input_length": 700, "output_length": 5, "hash_ids": [0, n]} for n in (1, 2)]
    trace = read("\n".join(map(json.dumps, rows)))
    first, second, again = (set(arrival.blocks) for arrival in islice(trace.at(2), 3))
    assert (trace.rate, len(first), len(first & second), first & again) == (2, 10, 8, set())


def test_the_log_is_put_in_order_of_arrival_and_keeps_refused_requests(read):
    trace = read(logged({"time": 12, "adapter": "a"}, {"time": 10, "outcome": "unavailable", "output_tokens": 0}))
    assert shapes(trace) == [(0, 70, 9), (2, 70, 9)]
    assert [arrival.adapter for arrival in trace.arrivals] == ["", "a"]


def test_one_model_is_chosen_from_a_log(read):
    text = logged({"time": 1}, {"time": 2}, {"time": 3, "model": "other"})
    assert len(read(text, "m").arrivals) == 2
    with pytest.raises(SetupError, match="choose one with --model"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a trace"),
        (b"\x1f\x8b\x08\xff", "uncompressed UTF-8"),
        (AZURE.replace("396", "1.396"), "line 3 is .*1.396"),
        (AZURE.replace("396", "1,396"), "line 3"),
        (AZURE.replace("2023-11-16", "01/02/2023"), "line 2"),
        (AZURE.replace("GeneratedTokens", "Out"), "no column generatedtokens"),
        (logged({"time": 1}, {"time": 1}), "different times"),
        (logged({"time": 1}, {"time": 2, "prompt_tokens": -1}), "line 2 .*prompt_tokens"),
        (SESSIONS[:-9], "line 2 .*truncated"),
        (SESSIONS.replace(",3.5", ""), "line 1 .*length 4"),
        (SESSIONS.replace("3.5", "-1"), "line 1 .*>= 0"),
        (SESSIONS.replace("3.5", '"nan"'), "line 1"),
        (SESSIONS + logged({"time": 1}), "line 3 .*turns"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(read, text, message):
    with pytest.raises(SetupError, match=message):
        read(text)


@pytest.mark.parametrize(
    "text",
    [SESSIONS, "\ufeff\r\n" + SESSIONS.replace("\n", "\r\n \r\n"), SESSIONS.rstrip().replace('":', '" : ')],
)
def test_sessions_as_people_save_them(read, text):
    assert read(text) == [
        Session(128, [Turn(640, 20, 0, 0), Turn(1000, 1, 576, 3.5), Turn(3000, 30, 960, 90)]),
        Session(0, [Turn(700, 10, 0, 0)]),
    ]


def test_a_log_with_an_adapter_named_turns_is_still_a_log(read):
    assert read(logged({"time": 1, "adapter": "turns"}, {"time": 2})).rate == 1
