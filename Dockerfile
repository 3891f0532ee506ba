# The .deb of `make package`, on Debian 12. docs/service.md has the commands.
FROM nvidia/cuda:13.0.1-devel-ubuntu22.04 AS toolkit

FROM debian:12-slim AS build
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
ENV PATH=/usr/local/cuda/bin:$PATH
RUN apt-get update && apt-get install -y --no-install-recommends make
COPY . /moerun
RUN make -C /moerun package CUDA=ON

FROM debian:12-slim
RUN --mount=from=build,source=/moerun/dist,target=/dist \
    apt-get update && \
    apt-get install -y --no-install-recommends /dist/moerun_*.deb libcurl4 ca-certificates && \
    rm -r /var/lib/apt/lists && \
    useradd --uid 1000 --create-home --home-dir /models moerun
# NVIDIA's container toolkit adds the driver, which is all that the program needs of CUDA.
ENV HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
VOLUME /models
EXPOSE 8080
ENTRYPOINT ["moerun"]
CMD ["--help"]
