# trtllm-router serve --config configs/minimal.yaml
# Only `model` is required. With GPUs this runs TensorRT-LLM on each of them; with none, two CPU workers.
models:
  smol:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
