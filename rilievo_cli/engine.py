"""Creates the depth service's engine in process, for the commands that need no server."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from rilievo_cli.options import load_pack
from rilievo_cli.startup import pause_garbage_collection, prepare_kernel_loading

if TYPE_CHECKING:
    from depth_service.inference.sessions import ImageSession
    from depth_service.pipelines.engine import Engine


@pause_garbage_collection()
def open_engine(model: str | None) -> tuple["Engine", str | None]:
    """Returns the engine and the SHA-256 of the pack that `model` (--model) names, or None for the default pack.

    The slow imports are inside this function, so that --help stays fast.
    """
    pack = load_pack(model) if model else None

    from rilievo.io.packs import DEFAULT_FACE_PACK, load_builtin_pack

    with ThreadPoolExecutor(1) as executor:
        executor.submit(load_builtin_pack, DEFAULT_FACE_PACK)  # fills its cache; zlib and hashlib release the GIL

        prepare_kernel_loading()

        from depth_service.inference.sessions import MediaPipeSessions
        from rilievo.settings import load_settings

        sessions = MediaPipeSessions.load(load_settings().weights_dir)
        first_run = executor.submit(_run_silently, sessions.segmenter)

        from depth_service.pipelines.engine import Engine

        engine = Engine(sessions)
        first_run.result()
    if pack:
        engine.load_pack(pack)
    return engine, pack.sha256 if pack else None


def _run_silently(session: "ImageSession") -> None:
    """Runs `session` with file descriptor 2 redirected to the null device: LiteRT always logs its first use to it."""
    import numpy as np

    stderr_fd, null_fd = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_fd, 2)
    try:
        session(np.zeros((session.size, session.size, 3), np.uint8))
    finally:
        os.dup2(stderr_fd, 2)
        os.close(stderr_fd)
        os.close(null_fd)
