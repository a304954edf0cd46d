# Eight simulated H100s on any machine, for load tests of clients and dashboards. The text is made up.
models:
  sim:
    engine: sim
    model: HuggingFaceTB/SmolLM2-135M-Instruct # only its tokenizer is used
    replicas: 8
    engine_args: {speed: 1.0}
