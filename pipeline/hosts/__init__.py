"""Wires the parts into processes: the embedded host and the roles on Kafka."""
