# SGLang in an image with no CUDA toolkit, no gcc and no cache. docs/without-compilers.md explains.
# Beside this file, put requirements.txt, and in wheels/ those of sgl-prebuilt and of the recording.
# BASE needs the Python version that you recorded with.
ARG BASE=python:3.12-slim

FROM ${BASE} AS install
RUN python -m venv /opt/venv
COPY requirements.txt /
COPY wheels /wheels
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps -r /requirements.txt /wheels/*.whl

FROM ${BASE}
# SGLang's own kernel library links to libnuma.
RUN apt-get update && apt-get install -y --no-install-recommends libnuma1 && rm -r /var/lib/apt/lists
COPY --from=install /opt/venv /opt/venv
# torch needs USER to be set if the UID has no passwd entry.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/tmp \
    USER=sglang \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN sgl-prebuilt verify
USER 10001:10001
EXPOSE 30000
ENTRYPOINT ["sgl-prebuilt", "run", "--strict", "--", "python", "-m", "sglang.launch_server", "--host", "0.0.0.0"]
