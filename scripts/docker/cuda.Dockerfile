# ft for NVIDIA GPUs. From the repository's root:
#
#   docker build -f scripts/docker/cuda.Dockerfile -t IMAGE .                                   # B200
#   docker build -f scripts/docker/cuda.Dockerfile -t IMAGE --build-arg CUDA_COMPUTE_CAP=90 .   # H100, H200
#
# Neither image runs on the other's GPUs. Building needs no GPU.
ARG CUDA=13.0.1

FROM rust:1.95-slim-bookworm AS rust

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
ARG CUDA_COMPUTE_CAP=100
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target,id=ft-cuda-${CUDA_COMPUTE_CAP} \
    cargo build --release --locked --features cuda && cp target/release/ft /ft

# The runtime image has cuBLAS, cuRAND, NVRTC and NCCL. The driver comes from the node.
FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
# NCCL loads the verbs libraries for RDMA. cuDNN comes from NVIDIA's apt repository, which the image lists,
# because the one in its cudnn variant is older than ft needs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates ibverbs-providers libibverbs1 \
        "libcudnn9-cuda-${CUDA_VERSION%%.*}" python3-venv \
    && rm -rf /var/lib/apt/lists/*
# Python runs reward functions. Pass --build-arg PYTHON_PACKAGES="..." for the packages that yours import.
ARG PYTHON_PACKAGES="math-verify pillow"
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH
RUN python3 -m venv /opt/venv && pip install --no-cache-dir pip $PYTHON_PACKAGES
COPY --from=build /ft /usr/local/bin/ft
WORKDIR /workload/work
ENTRYPOINT ["ft"]
