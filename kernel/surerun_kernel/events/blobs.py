"""Where bodies too large for a row are kept: a folder, or S3."""

import asyncio
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from surerun_kernel.errors import Unavailable


class Blobs:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")

    @cached_property
    def _files(self) -> Any:
        import fsspec  # slow to import, and most processes never need it

        return fsspec.url_to_fs(self._url)[0]

    async def put(self, name: str, data: bytes) -> None:
        """Returns once the blob is durable."""
        await self._do(self._put, name, data)

    async def get(self, name: str) -> bytes:
        return bytes(await self._do(self._files.cat_file, name))

    async def delete(self, name: str) -> None:
        if await self._do(self._files.exists, name):
            await self._do(self._files.rm_file, name)

    async def _do(self, action: Any, name: str, *arguments: bytes) -> Any:
        try:
            return await asyncio.to_thread(action, f"{self._url}/{name}", *arguments)
        except OSError as error:
            raise Unavailable(f"The blob store failed: {error}") from error

    def _put(self, url: str, data: bytes) -> None:
        if "file" not in self._files.protocol:
            self._files.pipe_file(url, data)
            return
        path = Path(url.removeprefix("file://"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        for written in (path, path.parent, path.parent.parent):
            descriptor = os.open(written, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
