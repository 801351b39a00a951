"""Faults and churn against every role, on Apache Kafka; see docs/reliability.md."""
