"""Creates the depth service's app, and at start-up its inference sessions and pipelines."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from fastapi import FastAPI

from depth_service.api import capture_routes, measurement_routes, photo_routes, scan_routes, stream_routes, video_routes
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.pipelines.engine import Engine
from depth_service.pipelines.live import LivePipeline
from rilievo.io.meshes.export import encode_obj_files
from rilievo.io.meshes.mesh import Mesh
from rilievo.sample import read_sample_photo
from rilievo.schemas.faces import PhotoToDepthOptions, PhotoToMeshOptions
from rilievo.schemas.scans import DepthCamera
from rilievo.schemas.streams import StreamOptions
from rilievo.server.routing import add_routes
from rilievo.server.service import create_service
from rilievo.server.workers import WorkerPool
from rilievo.settings import Settings


def create_app(settings: Settings, *, warm_up: bool = True) -> FastAPI:
    """Create the app. With `warm_up`, start-up loads the kernels and fills the caches, so no request waits for them."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(WorkerPool()) as workers:
            sessions = await workers.run(MediaPipeSessions.load, settings.weights_dir)
            engine = await workers.run(Engine, sessions)
            engine.builtin_embedder.start_download(settings.embedding_url)
            app.state.engine, app.state.workers = engine, workers
            app.state.streams = stream_routes.StreamRegistry(workers.thread_count)
            if warm_up:
                await asyncio.gather(workers.run(_warm_up_photos, engine), workers.run(_warm_up_scans, engine))
            yield

    app = create_service("depth", settings, lifespan)
    add_routes(app, photo_routes.router, scan_routes.router, video_routes.router, capture_routes.router)
    add_routes(app, measurement_routes.router, stream_routes.router)
    return app


def _warm_up_photos(engine: Engine) -> None:
    photo_routes.create_mesh_file(engine, [read_sample_photo()], PhotoToMeshOptions(), None)
    photo_routes.create_depth_file(engine, [read_sample_photo()] * 2, PhotoToDepthOptions(check_person=False), None)
    if engine.default.pack.expression_model:
        live = LivePipeline(engine.default, StreamOptions())
        for index in range(2):
            stream_routes.fit_image(live, read_sample_photo(), index)


def _warm_up_scans(engine: Engine) -> None:
    template = engine.default.pack.template
    files = encode_obj_files(Mesh(template.surface.mean, template.triangles), "mean")
    engine.get_scan_pipeline(None).fit_scans(list(files.items()), DepthCamera())
