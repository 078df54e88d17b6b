# One image for the controller, the agent and the gateway: docker build --tag moorage:0.1.0 .
ARG HAMI_VERSION=v2.10.0
ARG HAMI_IMAGE=projecthami/hami:${HAMI_VERSION}
ARG PYTHON_IMAGE=python:3.12-slim
FROM ${HAMI_IMAGE} AS hami

FROM ${PYTHON_IMAGE} AS build
# The clouds' SDKs. Leave it empty for a fleet that never bursts to AWS or Modal.
ARG EXTRAS="[aws,modal]"
RUN python -m venv /opt/moorage
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
RUN /opt/moorage/bin/pip install --no-cache-dir --constraint /source/constraints.txt pip
RUN /opt/moorage/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}"
# Helm, from conda-forge, renders functions' charts.
RUN /opt/moorage/bin/python -c "import shutil; from moorage.sandbox.binaries import conda_programs; \
shutil.copy(conda_programs('helm', ['kubernetes-helm'], 'Helm') / 'helm', '/opt/moorage/bin')"

FROM ${PYTHON_IMAGE}
ARG HAMI_VERSION
# HAMi-core, under the Apache License 2.0. The agent mounts it into each GPU container.
COPY --from=hami /k8s-vgpu/lib/nvidia/libvgpu.so.${HAMI_VERSION} /opt/hami/libvgpu.so
COPY --from=build /opt/moorage /opt/moorage
# The root file system is read-only, and Numba keeps its compiled kernel between a container's restarts.
ENV PATH=/opt/moorage/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
USER 65532:65532
ENTRYPOINT ["moorage"]
