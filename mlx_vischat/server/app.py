"""The application: its routes, and what stands in front of them."""

from __future__ import annotations

from http import HTTPStatus
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from mlx_vischat.decision.request import DecisionBody
from mlx_vischat.errors import VischatError
from mlx_vischat.server import about, chat, decisions, responses
from mlx_vischat.server.chat_schema import ChatBody
from mlx_vischat.server.guards import Guard, check_key, check_site
from mlx_vischat.server.intake import Intake
from mlx_vischat.server.openapi import describe
from mlx_vischat.server.page import page_router
from mlx_vischat.server.request_log import RequestLog
from mlx_vischat.server.responses_schema import ResponsesBody
from mlx_vischat.server.service import Service
from mlx_vischat.server.wire import error_reply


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
                expose_headers=["Retry-After"],
            ),
            Middleware(Guard, check_key, settings),
            Middleware(Intake, settings),
        ],
    )
    app.state.service = service
    for routes in (chat, responses, decisions, about):
        app.include_router(routes.router)
    if settings.ui:
        app.include_router(page_router())
    describe(app, [ChatBody, ResponsesBody, DecisionBody], has_key=settings.api_key is not None)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.detail == HTTPStatus(error.status_code).phrase:
        asked = f"{request.method} {request.scope['path'][:200]}"
        error.detail = f"{asked}: {error.detail.lower()}. /docs lists the routes."
    return error_reply(error)
