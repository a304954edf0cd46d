"""The inputs, outputs and defaults of Triton's TensorRT-LLM models."""

import numpy as np
import pytest
from tritonclient.grpc import InferRequestedOutput

from tests.support.triton import joined, parameter, tensors, texts

PROMPT = "Machine learning is"
IDS = [29968, 1380, 314]  # its tokens


def by_ids(client, ids=IDS, **inputs):
    return client.infer("tensorrt_llm", tensors(input_ids=ids, input_lengths=len(ids), request_output_len=8, **inputs))


def test_the_documented_generate_call(router):
    response = router.generate(bad_words="", stop_words="", pad_id=2, end_id=2, id="r1")
    assert response.json == {
        "id": "r1",
        "model_name": "ensemble",
        "model_version": "1",
        "text_output": PROMPT + router.text(),
    }
    assert response.worker.startswith("tiny-") and len(router.text()) >= 8


def test_generate_stream_gives_a_token_an_event_and_no_prompt(router):
    response = router.generate('100% "q"', route="generate_stream", id="%s", parameters={"stream": True})
    assert (response.headers["content-type"], response.headers["x-accel-buffering"]) == (
        "text/event-stream; charset=utf-8",
        "no",
    )
    assert [event["id"] for event in response.events] == ["%s"] * 8
    assert "".join(event["text_output"] for event in response.events) == router.text('100% "q"')
    assert len(router.generate(route="generate_stream").events) == 1


@pytest.mark.parametrize("empty_final", [False, True])
@pytest.mark.parametrize("ending", ["length", "end token at once", "stop word"])
def test_exactly_one_response_is_final(router, client, stream, empty_final, ending):
    whole, first = router.text(), by_ids(client).as_numpy("output_ids")[0, 0, 3]
    inputs, expected = {
        "length": ({}, whole),
        "end token at once": ({"end_id": int(first)}, ""),
        "stop word": ({"stop_words": [whole[3:12]]}, whole[:12]),
    }[ending]
    options = {"enable_empty_final_response": empty_final}
    stream.send("a", options=options, text_input=PROMPT, max_tokens=8, stream=True, **inputs)
    results = stream.collect()["a"]
    assert [parameter(result, "triton_final_response") for result in results] == [False] * (len(results) - 1) + [True]
    assert joined(results) == expected
    stream.send("b", text_input=PROMPT, max_tokens=1)
    assert list(stream.collect()) == ["b"]


def test_token_ids_agree_with_text(router, client, stream, tokenizer):
    result = by_ids(client)
    [[tokens]] = result.as_numpy("output_ids").tolist()
    assert tokenizer.decode(tokens, True) == PROMPT + router.text()
    assert result.as_numpy("sequence_length").tolist() == [[11]]
    assert by_ids(client, exclude_input_in_output=True).as_numpy("output_ids").tolist() == [[tokens[3:]]]
    stream.send("a", "tensorrt_llm", input_ids=IDS, input_lengths=3, request_output_len=8, streaming=True)
    assert [result.as_numpy("output_ids").tolist() for result in stream.collect()["a"]] == [[[[t]]] for t in tokens[3:]]


def test_word_lists(client):
    [[tokens]] = by_ids(client, exclude_input_in_output=True).as_numpy("output_ids").tolist()
    words = np.array([[[7, *tokens[2:4], 0], [1, 3, -1, -1]]], "int32")
    assert by_ids(client, stop_words_list=words).as_numpy("output_ids").tolist() == [[IDS + tokens[:4]]]
    [[avoided]] = by_ids(client, bad_words_list=words, exclude_input_in_output=True).as_numpy("output_ids").tolist()
    assert avoided[:3] == tokens[:3] and avoided[3] != tokens[3]
    for none in (np.array([[[0], [-1]]], "int32"), np.zeros((1, 2, 0), "int32")):
        assert by_ids(client, stop_words_list=none).as_numpy("output_ids").tolist() == [[IDS + tokens]]


def test_a_bad_word_is_banned_after_a_space_too(router):
    pieces = [event["text_output"] for event in router.generate(route="generate_stream", stream=True).events]
    word = next(piece for piece in pieces if piece.startswith(" "))
    assert word not in router.text(bad_words=[word.strip()])


def test_the_llmapi_form(router, client):
    def row(value, dtype):
        return np.array([value], dtype)

    inputs = {
        "text_input": row(PROMPT, object),
        "return_finish_reason": row(True, bool),
        "return_stop_reason": row(True, bool),
    }
    result = client.infer("tensorrt_llm", tensors(**inputs))
    assert texts(result) == [PROMPT + router.text(max_tokens=32)]
    assert (texts(result, "finish_reason"), texts(result, "stop_reason")) == (["length"], ["None"])
    stop = router.text()[4:9]
    inputs |= {"sampling_param_stop": row(stop, object), "sampling_param_exclude_input_from_output": row(True, bool)}
    result = client.infer("tensorrt_llm", tensors(**inputs, sampling_param_max_tokens=row(8, "int32")))
    assert (texts(result), texts(result, "stop_reason")) == ([router.text()[:9]], [stop])


def test_a_batch_is_independent_rows(router, client, stream):
    prompts, lengths = ["one", "two words", "three"], [2, 9, 5]
    inputs = {"text_input": np.array(prompts, object)[:, None], "max_tokens": np.array(lengths, "int32")[:, None]}
    expected = [router.text(prompt, max_tokens=length) for prompt, length in zip(prompts, lengths, strict=True)]
    result = client.infer("ensemble", tensors(**inputs, exclude_input_in_output=True))
    assert (result.as_numpy("text_output").shape, texts(result)) == ((3, 1), expected)
    stream.send("a", **inputs, stream=True)
    results = stream.collect()["a"]
    assert [joined(r for r in results if r.as_numpy("batch_index").item() == row) for row in range(3)] == expected


def test_padded_rows_of_token_ids(client):
    inputs = {"input_ids": np.array([IDS, [5, 0, 0]], "int32"), "input_lengths": np.array([[3], [1]], "int32")}
    result = client.infer("tensorrt_llm", tensors(**inputs, request_output_len=8))
    assert result.as_numpy("sequence_length").tolist() == [[11], [9]]
    assert result.as_numpy("output_ids")[1, 0].tolist() == [*by_ids(client, [5]).as_numpy("output_ids")[0, 0], -1, -1]


def test_several_sequences_and_the_optional_outputs(client, stream):
    inputs = {"text_input": PROMPT, "max_tokens": 4, "num_return_sequences": 3, "temperature": 0.8, "random_seed": 1}
    inputs |= {"return_log_probs": True, "return_num_input_tokens": True, "return_num_output_tokens": True}
    result = client.infer("ensemble", tensors(**inputs))
    assert result.as_numpy("output_log_probs").shape == (1, 3, 4)
    assert (result.as_numpy("num_input_tokens").tolist(), result.as_numpy("num_output_tokens").tolist()) == (
        [[3]],
        [[4, 4, 4]],
    )
    only = client.infer("ensemble", tensors(**inputs), outputs=[InferRequestedOutput("cum_log_probs")])
    assert [output.name for output in only.get_response().outputs] == ["cum_log_probs"]
    stream.send("a", **inputs)
    assert sorted(result.as_numpy("sequence_index").item() for result in stream.collect()["a"]) == [0, 1, 2]


def test_the_reference_clients_defaults_are_taken(router):
    defaults = {"beam_width": 1, "top_k": 1, "top_p": 0.0, "temperature": 1.0, "length_penalty": 1.0, "min_length": 1}
    defaults |= {"return_context_logits": False, "num_draft_tokens": 0, "decoder_text_input": "", "lora_name": ""}
    assert router.text(**defaults, some_parameter="x") == router.text()


def test_three_ways_to_choose_an_adapter(router):
    poet = router.text(model="poet")
    assert poet == router.text(lora_name="poet") == router.text(model="poet", lora_name="poet")
    assert len({poet, router.text(), router.text(model="legal")}) == 3
    assert "LoRA task 7 not found in cache. Please send LoRA weights" in router.generate(lora_task_id=7).json["error"]


def test_a_lone_prompt_has_the_batch_index_that_older_clients_read(client, stream):
    stream.send("a", text_input=PROMPT, max_tokens=4, stream=True)
    results = [*stream.collect()["a"], client.infer("ensemble", tensors(text_input=PROMPT, max_tokens=4))]
    assert [result.as_numpy("batch_index").tolist() for result in results] == [[[0]]] * 5


def test_the_llmapi_backends_adapter_inputs_choose_by_name(router, client):
    inputs = {"lora_id": 1, "lora_name": "poet", "lora_path": "/on/the/old/server", "lora_ckpt_source": "hf"}
    result = client.infer("tensorrt_llm", tensors(text_input=PROMPT, sampling_param_max_tokens=8, **inputs))
    assert texts(result) == [PROMPT + router.text(model="poet")]


@pytest.mark.parametrize(
    "fields",
    [
        {"lora_id": 0},
        {"lora_path": "poet"},
        {"lora_int_id": 0},
        {"lora": "poet"},
        {"loraName": "poet"},
        {"model": "poet"},
        {"parameters": {"adapter_id": "poet"}},
        {"sampling_parameters": '{"lora_name": "poet"}'},
    ],
)
def test_no_other_way_to_name_an_adapter_gets_the_base_model(router, fields):
    response = router.post("/v2/models/ensemble/generate", {"text_input": PROMPT, "max_tokens": 1} | fields)
    assert response.status == 400 and "'lora_name'" in response.json["error"]


def test_an_adapter_in_a_grpc_parameter_is_refused_and_harmless_parameters_are_not(router, stream):
    stream.send("a", options={"parameters": {"lora_name": "poet"}}, text_input=PROMPT, max_tokens=1)
    assert "as the input 'lora_name'" in str(stream.next())
    assert router.text(parameters={"adapter_id": "", "model": "tiny", "exploration": 1}) == router.text()
