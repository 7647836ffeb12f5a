# What `sandbox-kernels image build python --from-project` builds. BASE has `python` and `pip` on its PATH.
ARG BASE=localhost/sandbox-kernels/python
FROM $BASE
ARG LIST
USER root
COPY . /opt/project-dependencies
RUN sh /opt/project-dependencies/install.sh "$LIST" && rm -rf /opt/project-dependencies
