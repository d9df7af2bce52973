# From the repository's root: docker build -f deploy/docker/shard.Dockerfile -t demask-shard:0.1.0 .
# PyTorch's wheels bring CUDA, NCCL and Triton, and the node brings the driver, so no CUDA base image is needed.
FROM python:3.11-slim-trixie

# Triton compiles C at run time, against the Python headers that the base image has.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache demask

ENV PATH=/opt/demask/bin:$PATH
WORKDIR /opt/source
# This release, with the Triton 3.6.0 that it requires, is the one that has run on a GPU.
RUN python3 -m venv /opt/demask \
    && pip install --no-cache-dir torch==2.11.0
COPY . .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir '.[nixl,otel]'

WORKDIR /
USER 10001:10001
# Some clusters mount the driver under /usr/local/nvidia and leave it to the image to look there.
ENV DEMASK_HOST=0.0.0.0 \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 50052
ENTRYPOINT ["demask"]
CMD ["shard"]
