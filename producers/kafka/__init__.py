"""Reading a Kafka cluster as its client."""
