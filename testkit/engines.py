"""One depth service engine, shared by everything in the test process."""

from functools import cache

import pytest

from depth_service.inference.sessions import MediaPipeSessions
from depth_service.pipelines.engine import Engine
from rilievo.settings import Settings


@cache
def get_shared_engine():
    return Engine(MediaPipeSessions.load(Settings().weights_dir))


@pytest.fixture
def engine():
    return get_shared_engine()
