"""The Faust app that hosts the engine on Kafka."""
