# R on IRkernel. Python is here for the sandbox's agent. BASE is Debian 12 or later.
ARG BASE=debian:13-slim
FROM $BASE
ENV LANG=C.UTF-8 TZ=Etc/UTC
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      fonts-dejavu-core python3-zmq r-cran-irkernel \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
