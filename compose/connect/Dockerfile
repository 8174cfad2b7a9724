# Apache's Kafka image with Debezium's PostgreSQL connector: the same jars that `tieout stack` runs.
FROM maven:3.9.11-eclipse-temurin-17 AS debezium
COPY pom.xml .
RUN mvn --batch-mode --quiet dependency:copy-dependencies -DincludeScope=runtime -DexcludeGroupIds=org.apache.kafka,org.slf4j -DoutputDirectory=/debezium

FROM apache/kafka:4.3.2
COPY --from=debezium /debezium /opt/plugins/debezium-postgres
COPY worker.properties log4j2.properties /etc/connect/
ENV KAFKA_HEAP_OPTS=-Xmx768m KAFKA_LOG4J_OPTS=-Dlog4j2.configurationFile=/etc/connect/log4j2.properties
EXPOSE 8083
CMD ["/opt/kafka/bin/connect-distributed.sh", "/etc/connect/worker.properties"]
