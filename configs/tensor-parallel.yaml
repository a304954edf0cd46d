# Two TensorRT-LLM workers of two GPUs each, with LoRA adapters. `trtllm-router check --config ...` shows the plan.
listen: {host: 127.0.0.1, http_port: 8000, grpc_port: 8001, metrics_port: 8002}

# They order the queue, and never cause a refusal.
latency_targets:
  first_token_s: 1.0
  prompt_token_s: 0.00005 # added to first_token_s for each prompt token
  output_token_s: 0.05
  pause_s: 2.0

models:
  llama:
    engine: trtllm
    model: meta-llama/Llama-3.1-8B-Instruct # a hub name, a checkpoint folder or a built engine folder
    gpus: [0, 1, 2, 3] # default: every visible GPU
    tensor_parallel: 2
    replicas: 2 # default: as many as the GPUs hold
    max_batch_size: 256
    host_kv_cache_gib: 32 # for each worker; default: from free host memory
    adapters: # slots are sized from these adapters' ranks
      dir: adapters/ # beside this file; each folder in it is an adapter in PEFT's format
    engine_args: {allreduce_strategy: NCCL} # handed to the engine unchanged
