"""The local stack: PostgreSQL, optionally Kafka and Debezium, and the services, as supervised processes."""
