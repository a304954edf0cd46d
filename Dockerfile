# docker build -t trtllm-router .                        for a GPU host
# docker build -t trtllm-router-front --target front .   for fronting existing servers
ARG TRTLLM_VERSION=1.2.1

FROM python:3.14-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source \
    && pip install --no-cache-dir --target /uv uv

FROM python:3.14-slim AS front
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir /wheel/*.whl \
    && useradd --uid 10001 --create-home --home-dir /var/lib/trtllm-router trtllm-router
USER 10001
EXPOSE 8000 8001 8002
CMD ["trtllm-router", "serve", "--config", "/etc/trtllm-router/router.yaml"]

FROM nvcr.io/nvidia/tensorrt-llm/release:${TRTLLM_VERSION} AS host
# The router gets a Python of its own. The workers run under the image's, which gains only msgspec.
RUN --mount=from=wheel,source=/wheel,target=/wheel --mount=from=wheel,source=/uv/bin,target=/uv \
    UV_PYTHON_INSTALL_DIR=/opt/python UV_TOOL_DIR=/opt/tools UV_TOOL_BIN_DIR=/usr/local/bin \
    /uv/uv tool install --no-cache --compile-bytecode --python 3.14 /wheel/*.whl \
    && python3 -m pip install --no-cache-dir msgspec
ENV TRTLLM_ROUTER_PYTHON=python3 XDG_STATE_HOME=/var/lib HF_HOME=/var/lib/trtllm-router/huggingface
EXPOSE 8000 8001 8002
# NVIDIA's entrypoint stays, as it sets the library paths.
CMD ["trtllm-router", "serve", "--config", "/etc/trtllm-router/router.yaml"]
