"""Run a chat template in Jinja's immutable sandbox, within a budget of time and memory."""

import json
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from mlx_vischat.text.template.placeholders import Placeholders

MAX_TEMPLATE = 200_000
MAX_SECONDS = 3
MAX_VALUE = 4_000_000
MAX_TOTAL = 100_000_000
MAX_INTEGER_BITS = 4_096
# Their time is out of proportion to their input, and they are for web pages.
_REMOVED_FILTERS = ("pprint", "striptags", "urlize", "wordwrap")


class OverBudgetError(Exception):
    """A template went past a limit. The message completes "The template ..."."""


class _Budget:
    """Sizes count characters and items. Time is the thread's CPU time, so load has no effect."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._left = MAX_TOTAL
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        # Reading the clock costs more than most steps do.
        if self._steps % 32 == 0 and time.thread_time() > self._deadline:
            raise OverBudgetError(f"runs for more than {MAX_SECONDS} seconds")

    def spend(self, size: int, most: int = MAX_TOTAL) -> None:
        self.step()
        self._left -= size
        if size > most or self._left < 0:
            raise OverBudgetError("builds too much text")

    def check_growth(self, subject: Any, arguments: list[Any], *, formats: bool = False) -> None:
        """Refuse an operation before it runs, if its result could be too large.

        Repeating, padding, joining and replacing make at most the subject's size times that of the
        arguments, where a number counts as its value. With `formats`, so do digits, as in "%99d".
        """
        if not arguments:
            return
        factor = sum(abs(item) if isinstance(item, int) else _size_of(item) for item in arguments)
        if formats and factor <= MAX_TOTAL:
            widths = re.findall(r"\d{1,12}", f"{subject}{arguments}")
            factor += max(map(int, widths), default=0)
        if _size_of(subject) * factor > MAX_TOTAL:
            raise OverBudgetError("builds too much text")


def _size_of(value: Any) -> int:
    """About the length of a value when printed. Counting stops once it is past the limit."""
    size, pending = 0, [value]
    while pending and size <= MAX_VALUE:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item) + 1
        elif isinstance(item, range):
            size += len(item)
        elif isinstance(item, Collection) and type(item).__module__ == "builtins":
            size += 1 + len(item)
            pending += [*item, *item.values()] if isinstance(item, Mapping) else item
        else:
            size += 1
    return size


# The state of one run. Filters read it here, since threads share the compiled template.
_budget: ContextVar[_Budget] = ContextVar("budget")
_placeholders: ContextVar[Placeholders] = ContextVar("placeholders")


class SandboxedTemplate:
    """A compiled template. Compiling and rendering raise OverBudgetError past a limit."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEMPLATE:
            raise OverBudgetError(f"is longer than {MAX_TEMPLATE:,} characters")
        environment = _Environment()
        # No budget is set yet, so Jinja can't work out constants and leaves them for the run.
        tree = _Metering().visit(environment.parse(text)).set_environment(environment)
        self._template = environment.from_string(tree)

    def render(self, placeholders: Placeholders, variables: Mapping[str, Any]) -> str:
        """The output, with the placeholders still in it."""

        def run() -> str:
            _budget.set(_Budget())
            _placeholders.set(placeholders)
            output = self._template.render(variables)
            _budget.get().spend(placeholders.size(output))
            return output

        return copy_context().run(run)


class _Environment(ImmutableSandboxedEnvironment):
    """Charges every operator, call, filter and output to the budget."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag],
            optimized=False,
            finalize=_charged,
        )
        filters: dict[str, Any] = self.filters | {
            "tojson": _to_json,
            "dictsort": _dictsort,
            "sum": _sum,
        }
        self.filters = {
            name: _metered(function, formats=name == "format")
            for name, function in filters.items()
            if name not in _REMOVED_FILTERS
        }
        self.filters.update(_charged=_charged, _steps=_steps)
        self.filters.update(default=filters["default"], d=filters["default"])
        for name in ("odd", "even", "divisibleby"):  # On a string, their % would format.
            self.tests[name] = _on_numbers(self.tests[name])
        del self.globals["lipsum"]
        self.globals.update(
            raise_exception=_raise_exception, strftime_now=_strftime_now, namespace=_Namespace
        )

    def concat(self, parts: Iterable[str]) -> str:
        kept, size = [], 0
        for part in parts:
            kept.append(part)
            if (size := size + len(part) + 1) > MAX_VALUE:
                break
        _budget.get().spend(size, MAX_VALUE)
        return "".join(kept)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Gemma 4's template reads a namespace for every two messages, and Jinja's check is slow.
        if type(obj) is _Namespace:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int | float) and isinstance(right, int | float):
            if operator == "**" and right > MAX_INTEGER_BITS:
                raise OverBudgetError("builds too large a number")
        elif operator != "+":
            subject, argument = (right, left) if isinstance(left, int) else (left, right)
            _budget.get().check_growth(subject, [argument], formats=operator == "%")
        return _charged(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        # The sandbox hands out str.format inside a wrapper.
        method = getattr(function, "__wrapped__", function)
        owner = getattr(method, "__self__", None)
        if isinstance(owner, str | bytes | int) or getattr(method, "__name__", "") == "fromkeys":
            given = tuple(map(_listed, given))
            # Jinja passes the variables of the enclosing loop or block under private names.
            options = [value for key, value in named.items() if not key.endswith("_vars")]
            formats = method.__name__.startswith("format")
            _budget.get().check_growth(owner, [*given, *options], formats=formats)
        return _charged(super().call(context, function, *given, **named))


class _Metering(NodeTransformer):
    """Charges what Jinja compiles to plain Python, which the environment never sees."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_steps")
        elif isinstance(node, nodes.Concat):
            return _filtered(_filtered(nodes.List(node.nodes), "_charged"), "join")
        elif (
            isinstance(node, nodes.List | nodes.Dict | nodes.Compare)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return _filtered(node, "_charged")
        return node


class _GenerationTag(Extension):
    """`{% generation %}` marks a model's own words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<namespace>"  # Namespaces that hold each other would print without bound.


def _filtered(node: Any, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


def _charged(value: Any) -> Any:
    """Charge the budget for a value that the template has built, and return it."""
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise OverBudgetError("builds too large a number")
    _budget.get().spend(_size_of(value), MAX_VALUE)
    return value


def _steps(items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


def _listed(value: Any) -> Any:
    return _charged(list(_steps(value))) if isinstance(value, Iterator) else value


def _metered(function: Callable[..., Any], formats: bool) -> Callable[..., Any]:
    # Some filters take the environment or a context before their subject.
    first = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def metered(*given: Any, **named: Any) -> Any:
        subject, arguments = _listed(given[first]), given[first + 1 :]
        _budget.get().check_growth(subject, [*arguments, *named.values()], formats=formats)
        return _charged(function(*given[:first], subject, *arguments, **named))

    return metered


def _on_numbers(test: Any) -> Callable[..., bool]:
    return lambda value, *rest: isinstance(value, int | float) and test(value, *rest)


@jinja2.pass_environment
def _sum(environment: jinja2.Environment, items: Any, attribute: Any = None, start: Any = 0) -> Any:
    if not isinstance(start, int | float):  # Adding lists copies the total for each one.
        _budget.get().check_growth([items, start], [len(items)])
    return jinja2.filters.sync_do_sum(environment, items, attribute, start)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(layout: str) -> str:
    _budget.get().check_growth(layout, [""], formats=True)
    return datetime.now().strftime(layout)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """JSON of the real text. Jinja's own filter also escapes for HTML, and sorts keys."""
    placeholders = _placeholders.get()
    _budget.get().spend(placeholders.size(json.dumps(value, ensure_ascii=False)))
    text = json.dumps(placeholders.reveal(value), ensure_ascii=ensure_ascii, **options)
    return placeholders.hide([text])


def _dictsort(value: Mapping[Any, Any], *given: Any, **named: Any) -> list[tuple[Any, Any]]:
    """Jinja's filter, in the order of the real keys."""
    placeholders = _placeholders.get()
    _budget.get().spend(placeholders.size("".join(map(str, value))))
    hidden = {placeholders.reveal(key): key for key in value}
    real = {key: value[placeholder] for key, placeholder in hidden.items()}
    return [(hidden[key], item) for key, item in jinja2.filters.do_dictsort(real, *given, **named)]
