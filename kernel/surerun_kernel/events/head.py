"""Apart from `chain`, so that a service's core can name a chain's end without importing Avro."""

from typing import NamedTuple


class Head(NamedTuple):
    """Where an entity's chain ends."""

    revision: int = 0
    hash: bytes = b""
