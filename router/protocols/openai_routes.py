"""The routes of vLLM, SGLang, trtllm-serve and llama.cpp that clients may use. None of them changes a server."""

from router.core.passthrough import CHAT, COMPLETIONS, RESPONSES

MODELS, MESSAGES, EMBEDDINGS, VERTEX = "/v1/models", "/v1/messages", "/v1/embeddings", "/vertex_generate"

PROBES = ("/health", "/v1/health", "/health_generate", "/ping")  # this and the next: the router answers them itself
LISTINGS = (MODELS, "/models")

OPENAI_STREAMS = frozenset({COMPLETIONS, CHAT, RESPONSES})
# Their streams end with an event that says so. Any other is whole if its HTTP body is.
MARKED_STREAMS = OPENAI_STREAMS | {
    *(MESSAGES, "/invocations"),
    *("/cohere/v2/chat", "/inference/v1/generate"),  # vLLM
    "/generate",  # SGLang
    *("/chat/completions", "/responses"),  # llama.cpp
}
GENERATING = MARKED_STREAMS | {
    f"{CHAT}/batch",  # vLLM
    *(VERTEX, "/api/chat", "/api/generate"),  # SGLang
    *("/completion", "/completions", "/infill"),  # llama.cpp
}
TRANSCRIBING = frozenset({"/v1/audio/transcriptions", "/v1/audio/translations", "/audio/transcriptions"})
MEDIA = TRANSCRIBING | {
    *("/v1/audio/speech", "/v1/images/generations", "/v1/images/edits", "/v1/videos/sync", "/v1/videos/generations"),
}
SCORING = {
    *(EMBEDDINGS, "/rerank", "/v1/rerank", "/v1/score", "/classify", "/v1/systemone"),
    *("/pooling", "/score", "/v2/rerank", "/v2/embed", "/generative_scoring"),  # vLLM
    *("/encode", "/v1/classify", "/v1/decisions"),  # SGLang
    *("/embedding", "/embeddings", "/reranking", "/v1/reranking"),  # llama.cpp
}
_READING = ("/version", "/api/tags")
NO_GPU = {
    *(*_READING, "/tokenize", "/detokenize", f"{MESSAGES}/count_tokens"),
    *(f"{route}/render" for route in (*OPENAI_STREAMS, MESSAGES)),  # vLLM
    *(f"{route}/derender" for route in (COMPLETIONS, CHAT)),
    *("/v1/tokenize", "/v1/detokenize", "/separate_reasoning", "/parse_function_call", "/api/show"),  # SGLang
    *(f"{route}/input_tokens" for route in (CHAT, RESPONSES, "/chat/completions", "/responses")),  # llama.cpp
    "/apply-template",
}

METHODS = (  # of every open route
    dict.fromkeys(GENERATING | MEDIA | SCORING | NO_GPU, ("POST",))
    | dict.fromkeys(("/generate", "/encode", "/classify", "/v1/rerank"), ("POST", "PUT"))
    | dict.fromkeys((*_READING, *LISTINGS), ("GET",))
)

# Closed like any other, but to name adapters or a server's files is their very purpose, so their fields go unchecked.
LOADING = {
    *(f"{root}/{verb}_lora_adapter" for root in ("", "/v1") for verb in ("load", "unload")),
    *("/lora-adapters", "/update_weights_from_disk"),
}

# Where each kind takes an adapter. vLLM takes one everywhere, and a server ignores one on any other route.
TAKING_ADAPTERS: dict[str | None, frozenset[str]] = {
    "sglang": frozenset({COMPLETIONS, CHAT, "/invocations", "/generate"}),
    "llama.cpp": OPENAI_STREAMS | {"/chat/completions", "/responses", "/completion", "/completions", "/infill"},
}
SGLANG_EMBEDDINGS = (EMBEDDINGS, "/encode", "/classify")  # these too, from 0.5.9
SGLANG_NATIVE = ("/generate", "/encode", "/classify", VERTEX)  # they have no `model`
LLAMA_APPLYING_ALL = TRANSCRIBING | {MESSAGES}  # it drops `lora` from these, and so applies every adapter
