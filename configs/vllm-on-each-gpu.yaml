# The supervisor starts another program's server on each GPU, and restarts and cleans up after it.
models:
  llama:
    engine: openai
    command: vllm serve meta-llama/Llama-3.1-8B-Instruct --host 127.0.0.1 --port {port}
    max_batch_size: 256
