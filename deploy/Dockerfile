# The worker's image. From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg EXTRAS=images -t feedline:0.1.0 .
ARG PYTHON=3.14

FROM python:${PYTHON}-slim AS build
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY deploy/install.py deploy/
COPY proto proto/
COPY server server/
COPY client client/
RUN python deploy/install.py /opt/feedline $EXTRAS

FROM python:${PYTHON}-slim
COPY --from=build /opt/feedline /opt/feedline
ENV PATH=/opt/feedline/bin:$PATH HOME=/tmp PYTHONHASHSEED=0 PYTHONUNBUFFERED=1
# Holds scratch files and Numba's cache. A volume stays writable under `docker run --read-only`.
VOLUME /tmp
# A numeric id, because Kubernetes cannot verify runAsNonRoot for a user name.
USER 65532:65532
WORKDIR /app
ENTRYPOINT ["feedline"]
