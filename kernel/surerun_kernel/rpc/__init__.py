"""gRPC: the public server, and the batched streams between services."""
