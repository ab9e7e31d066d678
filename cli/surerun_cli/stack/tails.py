"""Reads the processes' logs."""

from collections import deque
from pathlib import Path


class Tail:
    """The last lines of a log, and then whatever is added to it."""

    def __init__(self, path: Path, last: int, start: int = 0) -> None:
        self._path = path
        self._most: int | None = last
        self._offset = start

    def read(self) -> list[str]:
        """The complete lines that have not been returned yet."""
        lines: deque[bytes] = deque(maxlen=self._most)
        self._most = None
        if self._path.stat().st_size < self._offset:  # it has been trimmed
            self._offset = 0
        with self._path.open("rb") as log:
            log.seek(self._offset)
            for line in log:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                lines.append(line)
        return [line.decode(errors="replace").rstrip() for line in lines]
