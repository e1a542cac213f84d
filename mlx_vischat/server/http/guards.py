"""Who may call: the Host and Origin checks, and the API key."""

from __future__ import annotations

import base64
import hashlib
import ipaddress
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_vischat.server.http.wire import error_reply
from mlx_vischat.server.settings import ANY, Settings

_OPEN_PATHS = ("/", "/health", "/v1/health")


@dataclass
class Guard:
    """Middleware that answers a request itself if `check` raises."""

    app: ASGIApp
    check: Callable[[Settings, str, Headers], None]
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        try:
            self.check(self.settings, scope["path"], Headers(scope=scope))
        except HTTPException as refusal:
            app = error_reply(refusal, scope["path"])
        await app(scope, receive, send)


def check_site(settings: Settings, path: str, headers: Headers) -> None:
    if ANY in settings.cors:
        return
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    if not _is_own_name(name := _without_port(host), settings):
        raise HTTPException(
            403,
            f"The Host {name!r} is not a name of this server. Use its IP address or localhost, "
            "or start it with --allow-host.",
        )
    if origin not in (None, f"http://{host}", f"https://{host}", *settings.cors):
        raise HTTPException(
            403, f"Pages from the Origin {origin!r} may not call this server. Allow it with --cors."
        )


def _without_port(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdigit() else host).strip("[]")


def _is_own_name(name: str, settings: Settings) -> bool:
    """Another site can point its own name here (DNS rebinding), but it can't own an address."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        allowed = {*settings.hosts, *(_without_port(o.partition("://")[2]) for o in settings.cors)}
        return name.rpartition(".")[2] == "localhost" or name in allowed or ANY in allowed
    return True


def check_key(settings: Settings, path: str, headers: Headers) -> None:
    if settings.api_key is None or path in _OPEN_PATHS or path.startswith("/static/"):
        return
    if not any(
        secrets.compare_digest(key, settings.api_key.encode()) for key in _given_keys(headers)
    ):
        # A browser can't add a header to a page load, but it can ask for a password.
        challenge = 'Basic realm="vischat"' if path == "/docs" else "Bearer"
        raise HTTPException(
            401,
            "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or x-api-key.",
            {"WWW-Authenticate": challenge},
        )


def cache_scope(request: Request) -> str:
    """Requests share prompts only within this, as `cached_tokens` could spell out another's."""
    address = request.client.host if request.client else ""
    keys = sorted({key for key in _given_keys(request.headers) if key})
    return hashlib.sha256(repr((address, keys)).encode()).hexdigest()


def _given_keys(headers: Headers) -> tuple[bytes, bytes]:
    return _authorization_key(headers), headers.get("x-api-key", "").encode()


def _authorization_key(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode()
    try:
        return base64.b64decode(credentials).partition(b":")[2] if scheme == "Basic" else b""
    except ValueError:
        return b""
