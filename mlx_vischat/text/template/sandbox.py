"""Run a chat template in Jinja's immutable sandbox, within a budget of time and memory."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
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

from mlx_vischat.text.template.budget import MAX_INTEGER_BITS, MAX_VALUE, Budget, OverBudgetError
from mlx_vischat.text.template.stand_ins import StandIns

MAX_TEMPLATE = 200_000
# Their time is out of proportion to their input, and they are for web pages.
_REMOVED_FILTERS = ("pprint", "striptags", "urlize", "wordwrap")

# Filters belong to the compiled template, which threads share. These belong to one run.
_budget: ContextVar[Budget] = ContextVar("budget")
_stand_ins: ContextVar[StandIns] = ContextVar("stand_ins")


class SandboxedTemplate:
    """A compiled template. Compiling and rendering raise OverBudgetError past a limit."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_TEMPLATE:
            raise OverBudgetError(f"is longer than {MAX_TEMPLATE:,} characters")
        environment = _Environment()
        # No budget is set yet, so Jinja can't work out constants and leaves them for the run.
        tree = _Metering().visit(environment.parse(text)).set_environment(environment)
        self._template = environment.from_string(tree)

    def render(self, stand_ins: StandIns, variables: Mapping[str, Any]) -> str:
        """The output, with the stand-ins still in it."""

        def run() -> str:
            _budget.set(Budget())
            _stand_ins.set(stand_ins)
            output = self._template.render(variables)
            _budget.get().spend(stand_ins.size(output))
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
            finalize=_made,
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
        self.filters.update(_made=_made, _steps=_steps)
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
        return _made(super().call_binop(context, operator, left, right))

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
        return _made(super().call(context, function, *given, **named))


class _Metering(NodeTransformer):
    """Charges what Jinja compiles to plain Python, which the environment never sees."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "_steps")
        elif isinstance(node, nodes.Concat):
            return _filtered(_filtered(nodes.List(node.nodes), "_made"), "join")
        elif (
            isinstance(node, nodes.List | nodes.Dict | nodes.Compare)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load")
            or (isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice))
        ):
            return _filtered(node, "_made")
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


def _made(value: Any) -> Any:
    return _budget.get().made(value)


def _steps(items: Iterable[Any]) -> Iterator[Any]:
    return _budget.get().steps(items)


def _listed(value: Any) -> Any:
    return _made(list(_steps(value))) if isinstance(value, Iterator) else value


def _metered(function: Callable[..., Any], formats: bool) -> Callable[..., Any]:
    # Some filters take the environment or a context before their subject.
    first = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def metered(*given: Any, **named: Any) -> Any:
        subject, arguments = _listed(given[first]), given[first + 1 :]
        _budget.get().check_growth(subject, [*arguments, *named.values()], formats=formats)
        return _made(function(*given[:first], subject, *arguments, **named))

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
    """Jinja's own filter escapes for HTML and sorts keys, and would escape only the stand-ins."""
    stand_ins = _stand_ins.get()
    _budget.get().spend(stand_ins.size(json.dumps(value, ensure_ascii=False)))
    text = json.dumps(stand_ins.reveal(value), ensure_ascii=ensure_ascii, **options)
    return stand_ins.hide([text])


def _dictsort(value: Mapping[Any, Any], *given: Any, **named: Any) -> list[tuple[Any, Any]]:
    """Jinja's filter, in the order of the real keys."""
    stand_ins = _stand_ins.get()
    _budget.get().spend(stand_ins.size("".join(map(str, value))))
    hidden = {stand_ins.reveal(key): key for key in value}
    real = {key: value[stand_in] for key, stand_in in hidden.items()}
    return [(hidden[key], item) for key, item in jinja2.filters.do_dictsort(real, *given, **named)]
