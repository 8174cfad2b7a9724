# The consumer's image. From the repository's root: docker build -f compose/Dockerfile -t tieout .
# Add tieout.toml and your handlers to /app, as docs/containers.md shows.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
COPY . /src
RUN python3 -m venv /opt/tieout && /opt/tieout/bin/pip install --no-cache-dir -c /src/constraints.txt /src

FROM ${BASE}
RUN groupadd --gid 10001 tieout && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /app tieout
COPY --from=build /opt/tieout /opt/tieout
ENV PATH=/opt/tieout/bin:/usr/local/bin:/usr/local/sbin:/usr/bin:/usr/sbin:/bin:/sbin PYTHONUNBUFFERED=1
WORKDIR /app
USER 10001:10001
EXPOSE 9464
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
# No shell stands in between, so SIGTERM reaches tieout, which finishes its batch and leaves the group.
ENTRYPOINT ["tieout"]
CMD ["run", "--listen", "0.0.0.0:9464"]
