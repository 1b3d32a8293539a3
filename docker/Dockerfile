# One image for every service. Build it from the repository's root:
#   docker build -f docker/Dockerfile -t silotune:0.2.0 .
# BASE is any Debian or Ubuntu with Python 3.11 or later in its archive.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

# Debian's pip 23.0.1 cannot install from PyTorch's own indexes.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl nginx-light python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/silotune \
    && /opt/silotune/bin/pip install --no-cache-dir --upgrade pip
ENV PATH=/opt/silotune/bin:/usr/sbin:/usr/bin:/sbin:/bin

# PyTorch's default build for Linux brings its own CUDA libraries, and runs on a CPU too. For a far smaller image
# with no CUDA, set TORCH_INDEX to the index of PyTorch's CPU builds. For a V100, a Pascal card or a driver before
# 580, set it to that of the CUDA 12.6 builds. EXTRAS is a list such as [qlora,scorers].
ARG TORCH_INDEX=""
ARG EXTRAS=""
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX} torch
COPY pyproject.toml README.md LICENSE /src/
COPY silotune /src/silotune
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS}" && rm -rf /src

# A compose file may choose another user, so the home and the model cache are open to any. A file under /root
# on the host is mounted at the same path, so that folder must let others through.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp silotune \
    && install -d -o 10001 -g 10001 /work \
    && install -d -m 1777 /cache \
    && chmod 755 /root
ENV HOME=/tmp USER=silotune HF_HOME=/cache PYTHONUNBUFFERED=1 FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
# Otherwise PyTorch sends some CUDA products to Triton, which needs a C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1
USER 10001:10001
WORKDIR /work
CMD ["silotune", "--help"]
