"""Kafka: access, topics, readers and writers."""
