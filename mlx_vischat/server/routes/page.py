"""Serve the page's files. Nothing else in the server depends on them."""

from __future__ import annotations

from pathlib import Path

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse

_STATIC = Path(__file__).parents[1] / "static"
_SAMPLES = Path(__file__).parents[2] / "assets" / "text_samples.json"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "media-src blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def page_router() -> APIRouter:
    """A request picks from this list of files, so no path is ever built from it."""
    files = {p.relative_to(_STATIC).as_posix(): p for p in _STATIC.rglob("*") if p.is_file()}
    files[_SAMPLES.name] = _SAMPLES
    router = APIRouter(include_in_schema=False)

    @router.api_route("/static/{name:path}", methods=["GET", "HEAD"])
    async def file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], headers=_HEADERS)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await file("index.html")

    return router
