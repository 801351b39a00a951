# Apache Kafka, the four roles and a simulated fleet:
#   docker compose up --build
# Kafka is at 127.0.0.1:9092, and the dashboard at http://127.0.0.1:8470. Its password is FLEETSCALE_TOKEN, or
# "fleetscale". Nothing outlives `docker compose down -v`.
name: fleetscale

x-role: &role
  build: {context: ., dockerfile: deploy/Dockerfile}
  restart: on-failure
  environment: &environment
    FLEETSCALE_KAFKA: kafka:19092
  volumes: [fleet:/fleet]
  depends_on:
    kafka: {condition: service_healthy}
    fleet: {condition: service_healthy}

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "localhost:19092"]
      interval: 5s
      timeout: 20s
      retries: 20

  fleet:
    <<: *role
    command: [simulate, --out, /fleet, --listen, "0.0.0.0:6443", --advertise, fleet]
    depends_on: {}
    healthcheck: {test: [CMD, test, -s, /fleet/kubeconfig], interval: 2s, retries: 30}

  agents:
    <<: *role
    command: [agents]

  watch:
    <<: *role
    command: [watch, --kubeconfig, /fleet/kubeconfig, --config, /fleet/config.yaml, --signing-key-file, /fleet/signing-key]

  actuate:
    <<: *role
    command: [actuate, --kubeconfig, /fleet/kubeconfig, --config, /fleet/config.yaml, --signing-key-file, /fleet/signing-key]

  audit:
    <<: *role
    command: [audit, --data, /data/audit, --listen, "0.0.0.0:8470"]
    ports: ["127.0.0.1:8470:8470"]
    environment:
      <<: *environment
      FLEETSCALE_TOKEN: ${FLEETSCALE_TOKEN:-fleetscale}

volumes:
  fleet:
