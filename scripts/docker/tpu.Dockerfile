# ft for TPUs, or without libtpu for CPU pods. From the repository's root:
#
#   docker build -f scripts/docker/tpu.Dockerfile -t IMAGE .
#   docker build -f scripts/docker/tpu.Dockerfile -t IMAGE --target cpu .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target,id=ft-pjrt \
    cargo build --release --locked --features pjrt && cp target/release/ft /ft

# libtpu, the PJRT plugin for TPUs, is published as a Python wheel. Only its shared library is kept.
FROM python:3.12-slim-bookworm AS libtpu
# Pass --build-arg LIBTPU=libtpu==VERSION for a reproducible image.
ARG LIBTPU=libtpu
RUN pip install --no-cache-dir --no-deps --target /wheel "$LIBTPU"

FROM debian:bookworm-slim AS cpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*
# Python runs reward functions. Pass --build-arg PYTHON_PACKAGES="..." for the packages that yours import.
ARG PYTHON_PACKAGES="math-verify pillow"
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
RUN python3 -m venv /opt/venv && pip install --no-cache-dir pip $PYTHON_PACKAGES
COPY --from=build /ft /usr/local/bin/ft
WORKDIR /workload/work
ENTRYPOINT ["ft"]

FROM cpu AS tpu
COPY --from=libtpu /wheel/libtpu/libtpu.so /usr/local/lib/libtpu.so
ENV TPU_LIBRARY_PATH=/usr/local/lib/libtpu.so
