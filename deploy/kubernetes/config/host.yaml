listen: {host: 0.0.0.0}
log: {format: json}
shutdown_grace_s: 300 # below terminationGracePeriodSeconds in hosts.yaml
models:
  llm:
    engine: trtllm
    model: Qwen/Qwen2.5-7B-Instruct
