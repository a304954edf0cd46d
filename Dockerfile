# docker build -t trtllm-router .                        for a GPU host
# docker build -t trtllm-router-front --target front .   for fronting existing servers
ARG TRTLLM_VERSION=1.2.1

FROM python:3.12-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM python:3.12-slim AS front
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir /wheel/*.whl \
    && useradd --uid 10001 --create-home --home-dir /var/lib/trtllm-router trtllm-router
USER 10001
EXPOSE 8000 8001 8002
CMD ["trtllm-router", "serve", "--config", "/etc/trtllm-router/router.yaml"]

FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM_VERSION} AS host
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# The libraries that we share with TensorRT-LLM stay at the image's versions, or the build fails.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip list --format=freeze | grep -iE '^(numpy|protobuf|tokenizers|safetensors|huggingface.hub)==' >/tmp/kept.txt \
    && pip install --no-cache-dir --constraint /tmp/kept.txt /wheel/*.whl \
    && rm /tmp/kept.txt
ENV XDG_STATE_HOME=/var/lib HF_HOME=/var/lib/trtllm-router/huggingface
EXPOSE 8000 8001 8002
# NVIDIA's entrypoint stays, as it sets the library paths.
CMD ["trtllm-router", "serve", "--config", "/etc/trtllm-router/router.yaml"]
