"""Detection of job items that crash their worker. An attempt's row remains only if its process died during it."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

from sqlalchemy import Engine, delete, func, insert, literal, select

from gateway.storage.queries import execute_write, read_rows
from gateway.storage.tables import job_attempts, job_inputs
from rilievo.server.database import begin_write


class CrashCounter:
    """Counts crashes for one worker process. It costs two writes per item, so only recovered batches use it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._process_id = engine, secrets.token_hex(8)
        self._isolation_lock = asyncio.Lock()

    @asynccontextmanager
    async def record_attempt(self, job_id: str, position: int) -> AsyncIterator[int]:
        """Record an attempt during the block, and yield the number of processes that died during earlier ones.

        Items with a crash run one at a time, so that another item's crashes do not also count against them.
        """
        is_this_item = (job_attempts.c.job_id == job_id) & (job_attempts.c.position == position)
        is_this_process = job_attempts.c.process_id == self._process_id
        deletion = delete(job_attempts).where(is_this_item, is_this_process)

        def insert_attempt() -> None:
            row = select(job_inputs.c.job_id, job_inputs.c.position, literal(self._process_id))
            row = row.where(job_inputs.c.job_id == job_id, job_inputs.c.position == position)
            with begin_write(self._engine) as connection:
                connection.execute(deletion)  # a database outage may have left the row
                connection.execute(insert(job_attempts).from_select(list(job_attempts.c), row))

        count_query = select(func.count()).where(is_this_item, ~is_this_process)
        [(crash_count,)] = await asyncio.to_thread(read_rows, self._engine, count_query)
        async with self._isolation_lock if crash_count else nullcontext():
            await asyncio.to_thread(insert_attempt)
            try:
                yield crash_count
            finally:
                await asyncio.to_thread(execute_write, self._engine, deletion)
