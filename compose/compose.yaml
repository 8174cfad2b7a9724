# The ERP example with its monitoring: `docker compose up`. See docs/containers.md.
name: tieout

x-service: &service
  restart: unless-stopped
  logging: {driver: local}  # it rotates

x-often: &often {interval: 5s, timeout: 10s, retries: 12, start_period: 60s}

x-postgres: &postgres
  <<: *service
  image: postgres:15.18
  command:  # both are captured, since one table is two-way
    - postgres
    - --wal_level=logical
    - --max_replication_slots=20
    - --max_wal_senders=20
    - --max_slot_wal_keep_size=20GB
  shm_size: 256m
  healthcheck:
    <<: *often
    test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]  # over TCP, which is closed until the first scripts have run

x-tieout: &tieout
  <<: *service
  build: {context: .., dockerfile: compose/Dockerfile}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - ./tieout.toml:/app/tieout.toml:ro
    - ../consumers/erp/handlers.py:/app/handlers.py:ro
  environment: &pipeline
    TIEOUT_SOURCE_DSN: host=source dbname=erp user=postgres password='${SOURCE_PASSWORD:-local-source}'
    TIEOUT_TARGET_DSN: host=target dbname=replica user=postgres password='${TARGET_PASSWORD:-local-target}'
    TIEOUT_KAFKA: kafka:9092
    TIEOUT_CONNECT_URL: http://connect:8083
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

services:
  source:
    <<: *postgres
    environment:
      POSTGRES_DB: erp
      POSTGRES_PASSWORD: ${SOURCE_PASSWORD:-local-source}
      TIEOUT_CONNECTOR_PASSWORD: ${CONNECTOR_PASSWORD:-local-connector}
    ports: ["127.0.0.1:15432:5432"]
    volumes:
      - source:/var/lib/postgresql/data
      - ../consumers/erp/schema.sql:/docker-entrypoint-initdb.d/1-schema.sql:ro
      - ./debezium-role.sql:/docker-entrypoint-initdb.d/2-role.sql:ro

  target:
    <<: *postgres
    environment:
      POSTGRES_DB: replica
      POSTGRES_PASSWORD: ${TARGET_PASSWORD:-local-target}
      TIEOUT_CONNECTOR_PASSWORD: ${CONNECTOR_PASSWORD:-local-connector}
    ports: ["127.0.0.1:15433:5432"]
    volumes:
      - target:/var/lib/postgresql/data
      - ../consumers/erp/balances.sql:/docker-entrypoint-initdb.d/1-balances.sql:ro
      - ./debezium-role.sql:/docker-entrypoint-initdb.d/2-role.sql:ro

  kafka:
    <<: *service
    image: apache/kafka:4.3.2
    environment:
      CLUSTER_ID: dGllb3V0LWNvbXBvc2UtMQ
      KAFKA_HEAP_OPTS: -Xmx512m
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LISTENERS: INTERNAL://:9092,CONTROLLER://:9093,HOST://:9094
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka:9092,HOST://127.0.0.1:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_DEFAULT_REPLICATION_FACTOR: 1
      KAFKA_MIN_INSYNC_REPLICAS: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:19092:9094"]
    volumes: ["kafka:/var/lib/kafka/data"]
    stop_grace_period: 30s
    healthcheck:
      <<: *often
      interval: 15s  # each check starts a JVM
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "127.0.0.1:9092"]

  connect:
    <<: *service
    build: connect
    environment:
      TIEOUT_KAFKA: kafka:9092
      TIEOUT_CONNECTOR_PASSWORD: ${CONNECTOR_PASSWORD:-local-connector}
    ports: ["127.0.0.1:8083:8083"]
    depends_on:
      kafka: {condition: service_healthy}
      source: {condition: service_healthy}  # so that Connect stops first: a blocked task stalls PostgreSQL's shutdown
      target: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:8083/health"]

  setup:
    <<: *tieout
    command: [setup]
    restart: "no"
    healthcheck: {disable: true}
    depends_on:
      source: {condition: service_healthy}
      target: {condition: service_healthy}
      connect: {condition: service_healthy}

  traffic:
    <<: *tieout
    entrypoint: [python3, -m, tieout_erp.traffic]
    command: ["${WRITES_PER_SECOND:-20}"]
    healthcheck: {disable: true}
    depends_on:
      setup: {condition: service_completed_successfully}

  # It publishes no port, so that it can scale: docker compose up --scale consumer=3
  consumer:
    <<: *tieout
    stop_grace_period: 30s
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:  # readiness, so that `docker compose ps` shows a halt; Compose restarts nothing for being unhealthy
      <<: *often
      retries: 3
      test:
        - CMD
        - python3
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)

  console:
    <<: *tieout
    command: [console, --listen, "0.0.0.0:8470"]
    environment:
      <<: *pipeline
      TIEOUT_CONSOLE_TOKEN: ${CONSOLE_TOKEN:-}  # with none, see: docker compose logs console
    ports: ["127.0.0.1:8470:8470"]
    depends_on:  # only this, so that it can be started to look at an outage
      target: {condition: service_healthy}
    healthcheck:
      <<: *often
      test:
        - CMD
        - python3
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8470); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)

  jaeger:
    <<: *service
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /etc/jaeger/jaeger.yaml]
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
      OTEL_TRACES_SAMPLER: always_off  # or it traces its own health check
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:4318:4318"]
    volumes: ["../observability/jaeger.yaml:/etc/jaeger/jaeger.yaml:ro"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:16686/api/services"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.6.0
    command: [--config.file=/etc/tieout/prometheus.yaml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["prometheus:/prometheus", "../observability/prometheus:/etc/tieout:ro"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    entrypoint:
      - sh
      - -ec
      - |
        sh /etc/tieout/render.sh >/tmp/alertmanager.yaml
        exec alertmanager --config.file=/tmp/alertmanager.yaml --storage.path=/alertmanager --cluster.listen-address=
    environment:
      TELEGRAM_BOT_TOKEN: ${TELEGRAM_BOT_TOKEN:-}
      TELEGRAM_CHAT_ID: ${TELEGRAM_CHAT_ID:-}
    tmpfs: ["/tmp:mode=1777"]
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["alertmanager:/alertmanager", "../observability/alertmanager:/etc/tieout:ro"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:9093/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:12.2.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-local-grafana}
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tieout.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - ../observability/grafana/provisioning:/etc/grafana/provisioning:ro
      - ../observability/grafana/dashboards:/etc/grafana/dashboards:ro
    healthcheck:
      <<: *often
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  source:
  target:
  kafka:
  prometheus:
  alertmanager:
  grafana:
