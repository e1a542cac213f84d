"""The application, with its routes and middleware, and the server that runs it."""

from __future__ import annotations

import errno
import socket
from http import HTTPStatus
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from mlx_vischat.decision.request import DecisionBody
from mlx_vischat.errors import InvalidInputError, VischatError
from mlx_vischat.server.http.guards import Guard, check_key, check_site
from mlx_vischat.server.http.intake import Intake
from mlx_vischat.server.http.request_log import RequestLog
from mlx_vischat.server.http.wire import SCHEMA_REFERENCE, WARNINGS_HEADER, Json, error_reply
from mlx_vischat.server.routes import (
    about,
    chat,
    decisions,
    messages,
    read,
    responses,
    systemone,
    transcriptions,
)
from mlx_vischat.server.routes.page import page_router
from mlx_vischat.server.routes.responses_reply import ItemStore
from mlx_vischat.server.service import Service

_GRACE_SECONDS = 1
_BODIES = (
    chat.ChatBody,
    responses.ResponsesBody,
    messages.MessagesBody,
    systemone.SystemOneBody,
    DecisionBody,
    read.ReadBody,
    transcriptions.TranscriptionForm,
)


def create_app(service: Service) -> FastAPI:
    settings = service.settings
    app = FastAPIOffline(
        title="mlx-vischat",
        version=version("mlx-vischat"),
        redoc_url=None,
        static_url="/docs/files",
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
        exception_handlers=dict.fromkeys((HTTPException, VischatError, Exception), _refuse),
        # A preflight carries no key, and a page must be able to read its 401.
        middleware=[
            Middleware(RequestLog),
            Middleware(Guard, check_site, settings),
            Middleware(
                CORSMiddleware,
                allow_origins=settings.cors,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["Retry-After", WARNINGS_HEADER],
            ),
            Middleware(Guard, check_key, settings),
            Middleware(Intake, settings),
        ],
    )
    app.state.service, app.state.response_items = service, ItemStore()
    for routes in (chat, responses, messages, decisions, systemone, read, transcriptions, about):
        app.include_router(routes.router)
    if settings.ui:
        app.include_router(page_router())
    generate_spec = app.openapi

    def spec_with_bodies_and_key() -> Json:
        """FastAPI sees neither, since the routes read their own bodies."""
        spec, bodies = generate_spec(), [(body, "validation") for body in _BODIES]
        _, schemas = models_json_schema(bodies, ref_template=SCHEMA_REFERENCE)  # type: ignore[arg-type]
        spec["components"]["schemas"] |= schemas["$defs"]
        if settings.api_key is not None:
            spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            spec["security"] = [{"key": []}]
        return spec

    app.openapi = spec_with_bodies_and_key  # type: ignore[method-assign]
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.detail == HTTPStatus(error.status_code).phrase:
        asked = f"{request.method} {request.scope['path'][:200]}"
        error.detail = f"{asked}: {error.detail.lower()}. /docs lists the routes."
    return error_reply(error, request.scope["path"])


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one. Clients that come before the server runs wait for it."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InvalidInputError(
                f"Port {port} on {host} is in use. Stop what has it, or choose another with --port."
            ) from None
        raise InvalidInputError(
            f"Can't listen on {host}, port {port} ({error}). Check --host and --port."
        ) from None
    # Connections inherit this. Without it, a reply's body waits for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """`run([listener])` serves until a signal comes or `should_exit` is set."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.worker.stop()  # Otherwise uvicorn would wait for every reply to end.
        await super().shutdown(sockets)
        if folder := self._service.pool.folder:
            folder.flush()  # After SIGTERM, uvicorn ends the process as soon as this returns.
