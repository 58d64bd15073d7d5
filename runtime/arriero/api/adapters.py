"""The LoRA adapters of a served model, by name."""

import contextlib
from collections.abc import AsyncIterator


class Adapters:
    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        yield
