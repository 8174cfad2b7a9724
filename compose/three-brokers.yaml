# Three brokers, of which any one may fail: docker compose -f compose.yaml -f three-brokers.yaml up
# Start from empty volumes: a topic keeps the replicas that it was made with.
x-replicated: &replicated
  KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093,2@kafka2:9093,3@kafka3:9093
  KAFKA_DEFAULT_REPLICATION_FACTOR: 3
  KAFKA_MIN_INSYNC_REPLICAS: 2
  KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 3
  KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 3
  KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 2

x-client: &client
  environment:
    TIEOUT_KAFKA: kafka:9092,kafka2:9092,kafka3:9092

services:
  kafka:
    environment: *replicated

  kafka2:
    extends: {file: compose.yaml, service: kafka}
    environment:
      <<: *replicated
      KAFKA_NODE_ID: 2
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka2:9092,HOST://127.0.0.1:19093
    ports: !override ["127.0.0.1:19093:9094"]
    volumes: ["kafka2:/var/lib/kafka/data"]

  kafka3:
    extends: {file: compose.yaml, service: kafka}
    environment:
      <<: *replicated
      KAFKA_NODE_ID: 3
      KAFKA_ADVERTISED_LISTENERS: INTERNAL://kafka3:9092,HOST://127.0.0.1:19094
    ports: !override ["127.0.0.1:19094:9094"]
    volumes: ["kafka3:/var/lib/kafka/data"]

  # Set-up follows Connect, and gives topics as many replicas as it finds brokers.
  connect:
    <<: *client
    depends_on:
      kafka2: {condition: service_healthy}
      kafka3: {condition: service_healthy}

  setup: *client
  consumer: *client
  console: *client

volumes:
  kafka2:
  kafka3:
