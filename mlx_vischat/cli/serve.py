"""`vischat serve`: chat completions, decisions and the page, over HTTP."""

from __future__ import annotations

import ipaddress
import json
import logging
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlx_vischat.api.pair import Pair
from mlx_vischat.cli import options
from mlx_vischat.cli.output import note
from mlx_vischat.errors import InvalidInputError
from mlx_vischat.hub.fit import check_memory
from mlx_vischat.hub.resolve import default_model, resolve_pair
from mlx_vischat.kernels import select_kernels
from mlx_vischat.media.image.decode import MAX_PIXELS
from mlx_vischat.server.settings import Settings
from mlx_vischat.weights.gguf_file import GGUFFile

if TYPE_CHECKING:
    from mlx_vischat.server.models import ServedModel

_MEBIBYTE = 1 << 20
_EXIT_WAIT_SECONDS = 1.0


def _limit(text: str, lowest: int, **more: Any) -> Any:
    return typer.Option(help=text, min=lowest, **more)


@dataclass(frozen=True)
class ServedFlags(options.ModelFlags):
    model: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            help="An alias, a decoder file, a folder, or org/repo:Q4_K_M. May be repeated.",
            show_default="VISCHAT_MODEL, or else SmolVLM2-500M",
        ),
    ] = None  # type: ignore[assignment]

    def served(self) -> list[ServedModel]:
        """Anything that has to be downloaded is, now. Several models load on first use."""
        from mlx_vischat.server.models import ServedModel

        names = self.model or [default_model()]
        if len(names) == 1:
            return [ServedModel.of(self._load(model=names[0] if self.model else None), names[0])]
        if (
            self.mmproj
            or self.chat_template
            or self.adapters()
            or self.draft not in ("auto", "off")
        ):
            raise typer.BadParameter(
                "--mmproj, --chat-template, --lora and a --draft file belong to one model. Leave "
                "them out when serving several, and keep each mmproj beside its decoder."
            )
        kernels, models = select_kernels(None, self.dtype, self.kv_bits), []
        for name in names:
            paths = resolve_pair(name, None, kernels)
            files = [GGUFFile(path) for path in (paths.decoder, paths.mmproj) if path]
            check_memory(files, kernels, self.context)
            load = partial(self._load, model=paths.decoder, mmproj=paths.mmproj)
            models.append(ServedModel(files, kernels, load, name, self.context))
        return models

    def _load(self, **names: Any) -> Pair:
        return options.ModelFlags(**vars(self) | names).load()


def serve(
    flags: ServedFlags,
    max_tokens: Annotated[
        int, _limit("The longest answer, unless a request sets its own limit.", 1)
    ] = Settings.max_tokens,
    temperature: options.TemperatureOption = Settings.temperature,
    seed: options.SeedOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.", min=0, max=65535)] = 8080,
    api_key: Annotated[
        str | None,
        typer.Option(help="Guards all but /health and the page.", envvar="VISCHAT_API_KEY"),
    ] = None,
    cors: Annotated[
        list[str] | None,
        typer.Option(help="An origin whose pages may call, or *. May be repeated."),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="Another name for this server, or *. May be repeated.")
    ] = None,
    ui: Annotated[bool, typer.Option(help="Serve the page at /.")] = True,
    slots: Annotated[int, _limit("Requests that run at once.", 1)] = Settings.slots,
    max_queue: Annotated[int, _limit("Requests that may wait.", 0)] = Settings.queue,
    max_body_mb: Annotated[int, _limit("A request's size.", 1)] = Settings.body_bytes // _MEBIBYTE,
    max_images: Annotated[int, _limit("Pictures in a request.", 0)] = Settings.images,
    max_pixels: Annotated[int, _limit("A picture's size.", 1, max=MAX_PIXELS)] = Settings.pixels,
    cache_mb: Annotated[
        int | None,
        _limit("For work kept between requests.", 0, show_default="the model's size, up to 2048"),
    ] = None,
    cache_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep long prompts here, across restarts.")
    ] = None,
    cache_dir_mb: Annotated[int, _limit("For --cache-dir.", 1)] = Settings.cache_dir_bytes
    // _MEBIBYTE,
    log: Annotated[bool, typer.Option(help="Print a line for each request.")] = True,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the address as JSON once it is ready.")
    ] = False,
) -> None:
    """Serve chat completions, decisions and a page to try them."""
    # FastAPI is slow to import, and no other command needs it.
    from mlx_vischat.server.app import Server, listen, url_of
    from mlx_vischat.server.http.request_log import LOGGER
    from mlx_vischat.server.service import Service

    try:
        options.SamplingFlags(temperature)
        settings = Settings(
            api_key=api_key,
            cors=cors or (),
            hosts=[host, *_machine_names(), *(allow_host or ())],
            ui=ui,
            slots=slots,
            queue=max_queue,
            body_bytes=max_body_mb * _MEBIBYTE,
            images=max_images,
            pixels=max_pixels,
            cache_bytes=None if cache_mb is None else cache_mb * _MEBIBYTE,
            cache_dir=cache_dir,
            cache_dir_bytes=cache_dir_mb * _MEBIBYTE,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
        )
    except InvalidInputError as error:
        raise typer.BadParameter(str(error)) from None
    with listen(host, port) as listener:
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note("warning: anyone who can reach this machine can use the server. Set --api-key.")
        service = Service(flags.served(), settings)
        names = [model.name for model in service.pool.models]
        server = Server(service)
        if log:
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            LOGGER.addHandler(handler)
            LOGGER.setLevel(logging.INFO)
        with suppress(KeyboardInterrupt):
            note(f"Serving {', '.join(names)} at {url_of(listener)} (Ctrl-C stops it)")
            if as_json:
                address = dict(zip(("host", "port"), listener.getsockname(), strict=False))
                record = {"url": url_of(listener), **address, "model": names[0], "models": names}
                print(json.dumps(record), flush=True)
            server.run([listener])
    if not service.close(_EXIT_WAIT_SECONDS):
        os._exit(0)  # A pass through the model can't be interrupted, and all is saved.


def _machine_names() -> list[str]:
    name = socket.gethostname()
    return [name, name.removesuffix(".local") + ".local"]
