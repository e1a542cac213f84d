"""A command's --help as plain sections, which leave most of a narrow terminal to the words.

`vischat` uses it too. It lives here because the suite must install alone.
"""

from __future__ import annotations

import inspect
import shutil
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.core import TyperCommand, TyperGroup

_INDENT, _WIDEST = 26, 100
_PLACEHOLDERS = {int: "N", float: "X", str: "TEXT", Path: "PATH"}


class Command(TyperCommand):
    def get_help(self, ctx: Any) -> str:
        return _help(self, ctx)


class Group(TyperGroup):
    def get_help(self, ctx: Any) -> str:
        return _help(self, ctx)


def _help(command: Any, ctx: Any) -> str:
    width = min(shutil.get_terminal_size().columns, _WIDEST) - 1
    sections, usage = defaultdict(list), [f"Usage: {ctx.command_path} [OPTIONS]"]
    for name, subcommand in getattr(command, "commands", {}).items():
        sections["Commands"].append(_entry(name, _paragraphs(subcommand)[0], width))
    usage += ["COMMAND ..."] if sections else []
    annotations = get_type_hints(inspect.unwrap(command.callback)) if command.callback else {}
    for parameter in command.get_params(ctx):
        kinds = _kinds(annotations.get(parameter.name))
        is_option = parameter.param_type_name == "option"
        name = _flags(parameter, kinds) if is_option else _argument(parameter)
        usage += [] if is_option else [name]
        if (text := _description(parameter, kinds)) and not parameter.hidden:
            title = (parameter.rich_help_panel or "Options") if is_option else "Arguments"
            sections[title].append(_entry(name, text, width))
    blocks = [_filled(text, width) for text in (" ".join(usage), *_paragraphs(command))]
    blocks += ["\n".join([f"{title}:", *entries]) for title, entries in sections.items()]
    return "\n\n".join(blocks)


def _paragraphs(command: Any) -> list[str]:
    return inspect.cleandoc(command.help or "").split("\n\n")


def _argument(parameter: Any) -> str:
    return parameter.metavar or parameter.name.upper() + "..." * (parameter.nargs != 1)


def _kinds(annotation: Any) -> list[Any]:
    """The plain types and literal choices that an annotation is made of."""
    parts = get_args(annotation)
    return [kind for part in parts for kind in _kinds(part)] if parts else [annotation]


def _flags(option: Any, kinds: list[Any]) -> str:
    flags = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    if option.is_flag:
        return flags
    return f"{flags} {option.metavar or _PLACEHOLDERS.get(kinds[0], 'NAME')}"


def _description(parameter: Any, kinds: list[Any]) -> str:
    sentences = [parameter.help or ""]
    if choices := [kind for kind in kinds if isinstance(kind, str)]:
        sentences.append(f"One of: {', '.join(choices)}.")
    default = parameter.show_default
    if default is True:
        default = parameter.default
    if not isinstance(default, bool) and default not in (None, ""):
        sentences.append(f"Default: {default}.")
    if getattr(parameter, "envvar", None):
        sentences.append(f"Also read from {parameter.envvar}.")
    return " ".join(sentences).strip()


def _entry(name: str, text: str, width: int) -> str:
    lines = _filled(text, width, " " * _INDENT)
    start = f"  {name}  "
    return start + lines[len(start) :] if len(start) <= _INDENT else f"  {name}\n{lines}"


def _filled(text: str, width: int, indent: str = "") -> str:
    return textwrap.fill(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
