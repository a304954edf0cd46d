listen: {host: 0.0.0.0}
log: {format: json}
shutdown_grace_s: 300 # below terminationGracePeriodSeconds in front.yaml
models: # a section for each protocol, over the same hosts
  triton:
    engine: triton
    urls: ["trtllm-hosts:8001"]
    follow_dns: true
  openai:
    engine: openai
    urls: ["http://trtllm-hosts:8000"]
    follow_dns: true
