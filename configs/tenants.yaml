# Open to the network, so with TLS and a key for each tenant. Make your own keys: `openssl rand -hex 24`.
listen: {host: 0.0.0.0}
tls: {cert: server.pem, key: server.key} # add client_ca for mutual TLS
keys:
  - {key: replace-this-key-1, tenant: search, priority: 1}
  - {key: replace-this-key-2, tenant: batch, priority: 9, requests_per_s: 50, adapters: [summaries-*]}
queue: {max_requests: 5000, timeout_s: 60} # past these, 429
log: {format: json, requests: requests.jsonl} # `simulate` can replay that file; it holds no prompts
models:
  llama:
    model: meta-llama/Llama-3.1-8B-Instruct
    adapters: {dir: adapters/}
