"""How facts travel between services: Kafka fed by Debezium, or the outboxes themselves."""
