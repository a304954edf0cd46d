# In place of NGINX, in front of servers that something else runs. Clients keep the servers' own model names.
models:
  tritons:
    engine: triton
    urls: [127.0.0.1:9001, 127.0.0.1:9011] # their gRPC ports
  vllms:
    engine: openai
    urls: [http://127.0.0.1:9100, http://127.0.0.1:9101]
    # Optional: vLLM tells its KV cache and its adapter slots, but not these two.
    max_batch_size: 256
    adapters: {host_slots: 32}
