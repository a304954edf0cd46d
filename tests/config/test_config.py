import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from router.cli.main import main
from router.cli.sources import read_config
from router.config.load import load_config
from router.core.errors import SetupError
from tests.support.router import COMMAND

EXAMPLES = sorted(Path(__file__).parents[2].glob("configs/*.yaml"))
MODEL = "models:\n  a:\n    model: m\n"


def load(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_each_example_loads_however_it_was_saved(path, tmp_path):
    text = path.read_text()
    plain = load(tmp_path, text)
    assert plain.models
    assert load(tmp_path, b"\xef\xbb\xbf\r\n" + text.replace("\n", "\r\n\r\n").encode()) == plain
    assert load(tmp_path, text.encode("utf-16")) == plain


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (MODEL + "    replicaz: 2\n", "c.yaml:4: models.a.replicaz: unknown key; did you mean 'replicas'?"),
        (MODEL + "listen:\n  port: 80\n", "c.yaml:5: listen.port: unknown key; did you mean"),
        (MODEL + "    adapters:\n      slots: 1\n", "c.yaml:5: models.a.adapters.slots: unknown key; did you mean"),
        (MODEL + "    replicas: two\n", "c.yaml:4: models.a.replicas: expected a whole number, not 'two'"),
        (MODEL + "    replicas: 0\n", "c.yaml:4: models.a.replicas: expected a whole number >= 1, not 0"),
        (MODEL + "    gpus:\n    - 0\n    - x\n", "c.yaml:6: models.a.gpus.1: expected a whole number, not 'x'"),
        (MODEL + "    engine: trt-llm\n", "c.yaml:4: models.a.engine: 'trt-llm' is not known; did you mean 'trtllm'?"),
        (MODEL + "    env: {A: [1]}\n", "c.yaml:4: models.a.env: expected text"),
        (MODEL + "    model: n\n", "c.yaml:4: models.a.model: it is already given on line 3"),
        (MODEL + "\treplicas: 2\n", "c.yaml:4: this is not valid YAML"),
        (MODEL + "    gpus: [0, 1\n", "from line 4"),
        (MODEL + "    urls: [a:1]\n", "c.yaml:4: models.a.urls: this is for other servers; set `engine`"),
        (MODEL + "listen: {http_port: 8001}\n", "c.yaml:4: listen: ports 8001, 8001 and 8002 must differ"),
        (MODEL + "keys: [{key: 12345678}]\n", "c.yaml:4: keys.0.key: expected text"),
        (MODEL + "keys: [{key: abcdefghi}]\n", "c.yaml:4: keys.0: `tenant` is missing"),
        (MODEL + "    aliases: [b]\n  b: {model: m}\n", "c.yaml:4: models.a.aliases: 'b' already names 'b'"),
        ("models:\n  a:\n    replicas: 2\n", "c.yaml:2: models.a: `model` is missing"),
        ("models:\n  a:\n", "c.yaml:2: models.a: expected a mapping"),
        ("models:\n  a: {engine: openai, urls: [host:80]}\n", "'host:80' is not an address such as http://"),
        ("models:\n  a: {engine: triton, urls: ['http://h:1']}\n", "is not an address such as 127.0.0.1:8001"),
        ("models:\n  a: {engine: openai, command: serve}\n", "it must hold {port}"),
        ("model: m\n", "c.yaml:1: model: unknown key; did you mean 'models'?"),
        (MODEL + "    on: 1\n", "c.yaml:4: models.a.on: unknown key"),
        pytest.param("a: " + "[" * 600, "not valid YAML", id="deep"),
        (MODEL + "keys:\n#  - key: revoked\n", "c.yaml:4: keys: it is empty"),
        (MODEL + "keys:\n- key: abcdefghi\n  tenant: t\n  models:\n", "c.yaml:7: keys.0.models: it is empty"),
        ("- a\n", "c.yaml:1: expected a mapping"),
        ("a: &a [*a]\n", "holds itself"),
        ("# nothing\n", "c.yaml is empty"),
        (b"models: caf\xe9\n", "not valid YAML in UTF-8"),
    ],
)
def test_a_mistake_gets_its_place_and_a_fix(tmp_path, text, said):
    with pytest.raises(SetupError) as caught:
        load(tmp_path, text)
    assert said in str(caught.value) and "12345678" not in str(caught.value)


def test_numbers_as_people_write_them(tmp_path):
    config = load(tmp_path, MODEL + "    env: {THREADS: 4}\nlatency_targets: {prompt_token_s: 5e-5}\nlisten:\n")
    assert (config.latency_targets.prompt_token_s, config.models["a"].env) == (0.00005, {"THREADS": "4"})


def test_relative_paths_start_at_the_file(tmp_path):
    (tmp_path / "m").mkdir()
    model = load(tmp_path, MODEL + "    tokenizer: org/name\n    adapters: {dir: loras}\n").models["a"]
    assert (model.model, model.tokenizer, model.adapters.dir) == (
        str(tmp_path / "m"),
        "org/name",
        str(tmp_path / "loras"),
    )


def test_options_override_the_file(tmp_path):
    load(tmp_path, MODEL + "    replicas: 3\nlisten: {http_port: 1, grpc_port: 2}\n")
    config = read_config({"config": tmp_path / "c.yaml", "replicas": 5, "http_port": 9, "engine": None})
    assert (config.models["a"].replicas, config.listen.http_port, config.listen.grpc_port) == (5, 9, 2)
    assert list(read_config({"model": "org/Some Model/"}).models) == ["Some-Model"]


def test_the_variable_names_the_interpreter_of_our_own_workers_where_nothing_else_does(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTLLM_ROUTER_PYTHON", "/variable")
    load(tmp_path, "models: {a: {model: m}, b: {model: m, python: /file}, c: {engine: triton, urls: ['127.0.0.1:1']}}")
    models = read_config({"config": tmp_path / "c.yaml"}).models
    assert [model.python for model in models.values()] == ["/variable", "/file", None]
    assert read_config({"model": "m", "python": "/option"}).models["m"].python == "/option"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["serve"], "give one of MODEL"),
        (["check", "--config", "missing.yaml"], "missing.yaml: No such file"),
        (["check", "./no/such/folder", "--engine", "sim"], "does not exist"),
        (["status", "--metrics-port", "1"], "Is it running?"),
    ],
)
def test_the_command_gives_a_message_and_no_traceback(arguments, said):
    result = CliRunner().invoke(main, arguments)
    assert isinstance(result.exception, SystemExit) and result.exit_code and said in result.output


def test_help_imports_nothing_heavy():
    command = [COMMAND[0], "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "serve" in done.stdout
    assert not {"numpy", "grpc", "aiohttp", "rich", "matplotlib"} & {
        line.split("|")[-1].strip() for line in done.stderr.splitlines()
    }


def test_a_variable_reaches_the_worker_as_it_was_typed(tmp_path):
    config = load(tmp_path, MODEL + "    env: {MASK: 010, DEBUG: on, SHARE: 0.50, AT: 12:30}\n")
    assert config.models["a"].env == {"MASK": "010", "DEBUG": "on", "SHARE": "0.50", "AT": "12:30"}


def test_relative_paths_start_at_a_link_and_not_at_its_target(tmp_path):
    """Kubernetes points the link at a new folder with each change to a ConfigMap."""
    (tmp_path / "version").mkdir()
    (tmp_path / "version" / "c.yaml").write_text(MODEL + "    tokenizer: ~no-such-user/t\n    adapters: {dir: loras}\n")
    (tmp_path / "c.yaml").symlink_to("version/c.yaml")
    assert load_config(tmp_path / "c.yaml").models["a"].adapters.dir == str(tmp_path / "loras")
