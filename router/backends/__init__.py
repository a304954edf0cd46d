"""How the router reaches a worker: our own link, a Triton server or an OpenAI server."""
