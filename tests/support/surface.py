"""What programs can be written against: exports, their members and arguments, flags and routes."""

import dataclasses
import inspect

import typer

import mlx_vischat
import vischat_conformance
from mlx_vischat.cli.app import app
from vischat_conformance.cli import app as conformance_app

# Users get these from loaders, and only their documented members are promised.
DOCUMENTED = {
    "Model": "create_session embed_text_rows tokenize_mm",
    "Pair": "ask create_chat decide_batch require_embedder",
    "VisionEmbedder": "encode_image prepare encode_prepared count_tokens",
    "Reply": "text reasoning tokens finish_reason usage timings deltas read close __next__",
    "Session": "eval decode_parts eval_embd eval_embd_span eval_embd_span_mrope generate "
    "generate_embd logits sample length fork restore",
}


def arguments(function):
    """[name, kind, default], with "required" or "object" where there is no plain default."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        plain = isinstance(value, str | int | float | tuple | None)
        return repr(value) if plain else "object"

    parameters = inspect.signature(function).parameters.values()
    return [[one.name, one.kind.name, default(one.default)] for one in parameters]


def python_surface():
    surface = {}
    for package in (mlx_vischat, vischat_conformance):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            takes_arguments = inspect.isfunction(value) or dataclasses.is_dataclass(value)
            surface[path] = arguments(value) if takes_arguments else None
            if inspect.isclass(value) and not issubclass(value, Exception):
                public = [member for member in dir(value) if not member.startswith("_")]
                promised = DOCUMENTED.get(name) if package is mlx_vischat else None
                for member in promised.split() if promised else public:
                    found = getattr(value, member)
                    is_method = inspect.isfunction(found) or inspect.ismethod(found)
                    surface[f"{path}.{member}"] = arguments(found) if is_method else None
    return surface


def command_flags():
    return {
        f"{program} {name}": sorted(
            flag
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
            if flag.startswith("-")
        )
        for program, commands in (("vischat", app), ("vischat-conformance", conformance_app))
        for name, command in typer.main.get_command(commands).commands.items()
    }


def routes(openapi):
    return sorted(f"{verb} {path}" for path, verbs in openapi["paths"].items() for verb in verbs)
