# Python on ipykernel, with numpy, pandas, matplotlib and ipywidgets. BASE is Debian 12 or later.
ARG BASE=debian:13-slim
FROM $BASE
ENV LANG=C.UTF-8 PATH=/opt/python/bin:$PATH
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates python3-venv \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && python3 -m venv /opt/python \
 && pip install --no-cache-dir ipykernel ipywidgets matplotlib numpy pandas
