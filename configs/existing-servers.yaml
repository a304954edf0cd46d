# In place of NGINX, in front of servers that something else runs. Clients keep the servers' own model names.
models:
  tritons:
    engine: triton
    urls: [127.0.0.1:9001, 127.0.0.1:9011] # their gRPC ports
  vllms:
    engine: openai
    urls: [http://127.0.0.1:9100, http://127.0.0.1:9101]
    # Optional, and worth giving: with these, a request waits in the router until a server can start it.
    max_batch_size: 256
    kv_cache_tokens: 400000
    adapters: {gpu_slots: 8, host_slots: 32}
