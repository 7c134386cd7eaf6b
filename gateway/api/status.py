"""Routes for health checks and metrics."""

from fastapi import Request, Response

from gateway.api.guard import create_guarded_router, get_resources
from gateway.api.operations import ANY_SCOPE, describe_operation
from rilievo.errors import UnavailableError
from rilievo.schemas.health import ComponentState, Health, Readiness
from rilievo.server.telemetry import build_metrics_response

router = create_guarded_router("Status")


@router.get("/healthz", **describe_operation())
async def check_health() -> Health:
    """Succeeds whenever the gateway process is running."""
    return Health()


@router.get("/readyz", **describe_operation(raises=[UnavailableError]))
async def check_readiness(request: Request) -> Readiness:
    """Reports which components are up. It fails only if both services are down, since otherwise some routes work."""
    resources = get_resources(request)
    is_up_by_name = {"depth": resources.depth.pool.is_up, "signature": resources.signature.pool.is_up}
    if not any(is_up_by_name.values()):
        raise UnavailableError("Neither the depth service nor the signature service is up.", retry_after_s=2)
    is_up_by_name |= {"database": resources.packs.uploaded.is_fresh(), "cache": True}
    try:
        await resources.cache.evict_expired()
    except UnavailableError:
        is_up_by_name["cache"] = False
    parts: dict[str, ComponentState] = {name: "up" if is_up else "down" for name, is_up in is_up_by_name.items()}
    return Readiness(status="ready" if all(is_up_by_name.values()) else "degraded", parts=parts)


@router.get("/metrics", **describe_operation(*ANY_SCOPE, files=["text/plain"]))
async def get_metrics() -> Response:
    """Returns this process's metrics in the Prometheus text format."""
    return build_metrics_response()
