# An image that runs on the driver alone: no compiler, no Triton, and not as root.
# From the repository's root: docker build -f wheels/Dockerfile --build-arg CUDA=cu129 .
ARG BASE=python:3.12-slim

FROM ${BASE} AS install
# Left empty, these two come from wheels/flavours.json.
ARG CUDA=
ARG TORCH_INDEX=
ARG TORCH=torch
# The root of a published index. Left empty, the wheel comes from dist/.
ARG WHEEL_INDEX=
# .dockerignore admits the matrix, pyproject.toml, the script and dist/.
COPY . /source
RUN sh /source/wheels/install_in_image.sh /opt/venv

FROM ${BASE}
COPY --from=install /opt/venv /opt/venv
# Any UID works: it needs no passwd entry, and downloads go to /tmp unless HF_HOME is mounted.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/tmp \
    USER=sgl-prebuilt \
    PYTHONDONTWRITEBYTECODE=1 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
EXPOSE 30000
CMD ["sgl-prebuilt", "doctor"]
