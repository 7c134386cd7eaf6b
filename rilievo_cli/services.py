"""Creates a service's app by name. Each service is imported on first use, because its imports are slow."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

    from rilievo.settings import Settings

_APP_MODULES = {"depth": "depth_service.api.app", "signature": "signature_service.app"}


def create_service_app(name: str, settings: "Settings", *, warm_up: bool = True) -> "FastAPI":
    """The app of the service `name`, which is "depth" or "signature". `warm_up` makes its first requests fast."""
    app: FastAPI = importlib.import_module(_APP_MODULES[name]).create_app(settings, warm_up=warm_up)
    return app
