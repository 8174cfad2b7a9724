# Jaeger 2 with one receiver and traces in memory. `tieout stack` and compose/ both run this file.
service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [batch]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
    logs:
      level: warn

receivers:
  otlp:
    protocols:
      http:
        endpoint: "${env:JAEGER_LISTEN_HOST:-127.0.0.1}:${env:JAEGER_OTLP_PORT:-4318}"

processors:
  batch:

exporters:
  jaeger_storage_exporter:
    trace_storage: memory

extensions:
  jaeger_storage:
    backends:
      memory:
        memory:
          max_traces: 50000
  jaeger_query:
    storage:
      traces: memory
    http:
      endpoint: "${env:JAEGER_LISTEN_HOST:-127.0.0.1}:${env:JAEGER_QUERY_PORT:-16686}"
    grpc:
      endpoint: "127.0.0.1:${env:JAEGER_GRPC_PORT:-16685}"
