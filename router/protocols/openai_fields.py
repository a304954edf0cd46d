"""Where the requests of vLLM, SGLang, trtllm-serve, llama.cpp and Dynamo hold what the router must look at."""

ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"  # vLLM's /invocations takes it in place of `model`
PRIORITY_HEADERS = (
    *("x-vllm-priority", "x-override-priority"),  # the second is SGLang's
    *("x-dynamo-request-priority", "x-dynamo-request-strict-priority"),
)

# These hold more options. Any other object may be the client's own data, such as a tool's schema, with any names.
OPTIONS = frozenset(
    {"sampling_params", "parameters", "instances", "options", "extra_body", "extra_params", "vllm_xargs"}
    | {"nvext", "agent_hints"}
)
PRIORITIES = ("priority", "strict_priority", "latency_sensitivity")
STORED = ("previous_response_id", "background", "session_params")
PICTURE_BACKGROUNDS = ("transparent", "opaque", "auto")  # the other meaning of `background`
USUAL = frozenset({"model", "prompt", "max_tokens", "temperature", "stream", "stream_options"})  # need no check

PROMPTS = ("prompt", "input", "documents", "text", "input_ids", "token_ids", "content", "texts", "input_prefix")
LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "max_new_tokens")

MEDIA = frozenset(
    {"image", "images", "image[]", "mask", "video", "audio", "input_audio", "file_url", "ref_audio"}
    | {f"{kind}_{form}" for kind in ("image", "video", "audio") for form in ("url", "data", "reference")}
    | {"input_reference", "reference_url"}
)
HOLDING_MEDIA = frozenset(
    {"messages", "input", "inputs", "content", "content_parts"}
    | {"query", "queries", "documents", "text_1", "text_2", "data_1", "data_2"}
)
INNER_PARTS = frozenset({"content", "output", "source"})  # not `input`, which in a message is a tool's arguments
URL_PARTS = ("url", "image_url", "video_url", "audio_url")  # a part of such a `type` may have its `url` beside that

# An answer's counts, in each API's words: the first of these sums that is not 0.
PROMPT_COUNTS = (
    *(("prompt_tokens",), ("tokens_evaluated",), ("prompt_eval_count",), ("cache_n", "prompt_n")),
    ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
)
OUTPUT_COUNTS = (("completion_tokens",), ("tokens_predicted",), ("eval_count",), ("predicted_n",), ("output_tokens",))
