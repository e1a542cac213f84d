"""A decision's schema as Pydantic models, and the fields that it stands for.

Every key either has an effect, only describes, or is refused.
"""

from __future__ import annotations

import json
import reprlib
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from fractions import Fraction
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Discriminator, Tag, model_validator
from pydantic_core import PydanticCustomError

from mlx_vischat.errors import InvalidInputError
from mlx_vischat.validation import Strict

Value = str | bool | int | float
FieldType = Literal["enum", "boolean", "integer", "number"]
Aggregate = Literal["mode", "median", "mean"]


@dataclass(frozen=True)
class Field:
    name: str
    kind: FieldType
    labels: tuple[str, ...]
    """Each value as text. Numbers are in rising order."""
    description: str = ""
    aggregate: Aggregate = "mode"
    is_range: bool = False
    """Whether the schema gave its numbers by their ends, and not one by one."""
    is_question: bool = False
    """Whether the description is asked as it is, even without a question mark."""
    catch_alls: tuple[str, ...] | None = None
    """The labels that stand for "none of the others", if the schema says which."""

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("integer", "number")

    def value(self, index: int) -> Value:
        label = self.labels[index]
        return label if self.kind == "enum" else json.loads(label)

    def label_of(self, value: Value) -> str:
        return next(label for i, label in enumerate(self.labels) if self.value(i) == value)


MAX_FIELDS, MAX_VALUES, MAX_LABEL_LENGTH = 32, 255, 1000
# Within these limits, distinct values stay distinct as float64.
MAX_DIGITS, MAX_DECIMALS = 15, 9

_DESCRIBING_KEYS = frozenset(
    {"title", "default", "example", "examples", "format", "deprecated", "readOnly", "writeOnly"}
    | {"$comment", "$id", "$schema"}
)
_RANGE_KEYS = ("minimum", "maximum", "step", "multipleOf")

Number = Annotated[float, pydantic.Field(gt=-(10**MAX_DIGITS), lt=10**MAX_DIGITS)]
Step = Annotated[float, pydantic.Field(gt=0, lt=10**MAX_DIGITS)]
_Listed = Annotated[str, pydantic.Field(max_length=MAX_LABEL_LENGTH)] | bool | Number
Choices = Annotated[list[_Listed], pydantic.Field(min_length=1, max_length=MAX_VALUES)]
_CatchAll = str | Annotated[list[str], pydantic.Field(max_length=MAX_VALUES)]


class FieldSpec(Strict):
    """A field's values are listed by `choices`, `enum` or `const`, or follow from its `type`."""

    hints = _DESCRIBING_KEYS

    type: Literal["enum", "string", "boolean", "integer", "number"] | None = None
    description: str = pydantic.Field("", description="The question to ask.")
    choices: Choices | None = None
    enum: Choices | None = None
    const: _Listed | None = None
    minimum: Number | None = None
    maximum: Number | None = None
    step: Step | None = pydantic.Field(None, description="1 for an integer; a number needs one.")
    multipleOf: Step | None = None
    aggregate: Aggregate | None = None
    x_aggregate: Aggregate | None = pydantic.Field(None, alias="x-aggregate")
    catch_all: _CatchAll | None = pydantic.Field(
        None, description='The choice that means "none of the others", or a list of such.'
    )
    x_catch_all: _CatchAll | None = pydantic.Field(None, alias="x-catch-all")

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in given.items():
            if key in keys or key in cls.hints or value is None:
                continue
            # In older JSON Schema these are flags, and false asks for nothing.
            if key in ("exclusiveMinimum", "exclusiveMaximum") and value is False:
                continue
            close = get_close_matches(str(key)[:50].lower(), keys, 1, 0.7)
            advice = f"Write {close[0]}" if close else f"A field takes: {', '.join(keys)}"
            advice = "Refer to an entry of the schema's $defs" if key == "$ref" else advice
            raise PydanticCustomError("unsupported", "{advice}", {"key": key, "advice": advice})
        return {key: given[key] for key in keys if key in given}

    def field(self, name: str) -> Field:
        entry = f"schema.{name}"
        for first, second in (
            ("choices", "enum"),
            ("step", "multipleOf"),
            ("aggregate", "x_aggregate"),
            ("catch_all", "x_catch_all"),
        ):
            if len({repr(getattr(self, key)) for key in (first, second)} - {"None"}) > 1:
                raise InvalidInputError(
                    f"{entry} has both {first} and {second.replace('_', '-')}. Keep one."
                )
        is_range = False
        if self.choices or self.enum or self.const is not None:
            kind, labels = self._listed(entry)
        elif self.type == "boolean":
            kind, labels = "boolean", ("true", "false")
        elif self.type == "integer" or self.type == "number":
            kind, labels, is_range = self.type, self._range(entry), True
        elif self.type == "enum":
            raise InvalidInputError(f"{entry}.choices is missing. List the allowed values.")
        else:
            raise InvalidInputError(
                f"{entry}.type is {self.type or 'missing'}. Use boolean, integer or number, "
                "or list the allowed values as choices."
            )
        aggregate = self.aggregate or self.x_aggregate or "mode"
        catch_alls = self._catch_alls(entry, labels if kind == "enum" else ())
        question = self.description.strip()
        field = Field(name, kind, labels, question, aggregate, is_range, catch_alls=catch_alls)
        for_numbers = [key for key in _RANGE_KEYS if getattr(self, key) is not None]
        for_numbers += [] if aggregate == "mode" else ["aggregate"]
        if for_numbers and not field.is_numeric:
            raise InvalidInputError(f"{entry}.{for_numbers[0]} is only for numbers. Leave it out.")
        return field

    def _catch_alls(self, entry: str, labels: tuple[str, ...]) -> tuple[str, ...] | None:
        if (given := self.x_catch_all if self.catch_all is None else self.catch_all) is None:
            return None
        marked = (given,) if isinstance(given, str) else tuple(given)
        for label in marked:
            if label not in labels:
                raise InvalidInputError(
                    f"{entry}.catch_all is {reprlib.repr(label)}, which is not one of the choices. "
                    "Add it to them."
                )
        return marked

    def _listed(self, entry: str) -> tuple[FieldType, tuple[str, ...]]:
        key = "enum" if self.enum else "choices" if self.choices else "const"
        values: list[Any] = self.enum or self.choices or [self.const]
        if self.const is not None:
            if repr(self.const) not in map(repr, values):  # 1 == True
                raise InvalidInputError(f"{entry}.const is not one of its {key}. Remove one key.")
            values = [self.const]
        for index, value in enumerate(values):
            if type(value) is not type(values[0]):
                raise InvalidInputError(
                    f"{entry}.{key}[{index}] is {reprlib.repr(value)}. Give values of one type: "
                    "strings, numbers or booleans."
                )
        kind: FieldType
        if isinstance(values[0], str):
            # In the protocol, an `enum` of strings wins over any type.
            kind, labels, types = "enum", values, ["string", self.type if self.enum else None]
        elif isinstance(values[0], bool):
            kind, labels, types = "boolean", [str(value).lower() for value in values], ["boolean"]
        else:
            numbers = sorted(self._listed_number(f"{entry}.{key}", value) for value in values)
            kind = "number" if any(map(_decimals, numbers)) else "integer"
            labels, types = [f"{number:f}" for number in numbers], [kind, "number"]
        if self.type not in (None, "enum", *types):
            raise InvalidInputError(
                f"{entry}.{key} holds values that are not of type {self.type}. Change one of them."
            )
        ((commonest, count),) = Counter(labels).most_common(1)
        if count > 1:
            raise InvalidInputError(
                f"{entry}.{key} holds {reprlib.repr(commonest)} {count} times. List it once."
            )
        return kind, tuple(labels)

    def _listed_number(self, entry: str, value: float) -> Decimal:
        low = value if self.minimum is None else self.minimum
        high = value if self.maximum is None else self.maximum
        number, step = _exact(entry, value), self.multipleOf or self.step
        origin = 0 if self.multipleOf or self.minimum is None else _exact(entry, low)
        if not low <= value <= high or (step and (number - origin) % _exact(entry, step)):
            raise InvalidInputError(
                f"{entry} holds {number:f}, which the field's range or step rules out. Remove it."
            )
        return number

    def _range(self, entry: str) -> tuple[str, ...]:
        is_whole, step_key = self.type == "integer", "multipleOf" if self.multipleOf else "step"
        given = {"minimum": self.minimum, "maximum": self.maximum}
        given[step_key] = self.multipleOf or self.step or (1 if is_whole else None)
        low, high, step = (_exact(f"{entry}.{key}", given[key], is_whole) for key in given)
        if low > high:
            raise InvalidInputError(
                f"{entry}.minimum ({low:f}) is above its maximum ({high:f}). Lower it."
            )
        steps = Fraction(high - low) / Fraction(step)
        if steps.denominator != 1 or (self.multipleOf and low % step):
            raise InvalidInputError(
                f"{entry}: {low:f} and {high:f} are not both on a grid of {step:f}. "
                f"Change an end, or the {step_key}."
            )
        if steps >= MAX_VALUES:
            raise InvalidInputError(
                f"{entry} has {int(steps) + 1:,} values, and the limit is {MAX_VALUES}. "
                "Narrow the range, or use a larger step."
            )
        decimals = max(_decimals(low), _decimals(step))
        if max(abs(low), abs(high)).scaleb(decimals) >= 10**MAX_DIGITS:
            raise InvalidInputError(f"{entry} has values of over {MAX_DIGITS} digits. Use fewer.")
        return tuple(f"{low + step * index:.{decimals}f}" for index in range(int(steps) + 1))


FieldSpecs = Annotated[dict[str, FieldSpec], pydantic.Field(min_length=1, max_length=MAX_FIELDS)]


class ObjectSchema(Strict):
    """A JSON Schema object. Every property is answered, and there is never another."""

    hints = _DESCRIBING_KEYS | {"description", "additionalProperties", "unevaluatedProperties"}

    type: Literal["object"] = "object"
    properties: FieldSpecs
    required: list[str] = pydantic.Field([])
    defs: dict[str, Any] = pydantic.Field({}, alias="$defs")
    definitions: dict[str, Any] = pydantic.Field({})

    @model_validator(mode="before")
    @classmethod
    def _follow_references(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Pydantic writes an Enum as a `$ref`."""
        targets = {
            f"#/{section}/{key}": target
            for section in ("$defs", "definitions")
            if isinstance(given.get(section), dict)
            for key, target in given[section].items()
            if isinstance(target, dict)
        }

        def followed(spec: Any) -> Any:
            if not isinstance(spec, dict) or str(spec.get("$ref")) not in targets:
                return spec
            return targets[spec["$ref"]] | {key: spec[key] for key in spec if key != "$ref"}

        if not isinstance(specs := given["properties"], dict):
            return given
        return given | {"properties": {name: followed(spec) for name, spec in specs.items()}}


def _shape_of(schema: Any) -> str:
    """Tell a JSON Schema from `{name: spec}`, in which a field may be called "properties"."""
    if not isinstance(schema, dict) or "properties" not in schema:
        return "<fields>"
    specs = schema["properties"]
    holds_specs = isinstance(specs, dict) and all(isinstance(one, dict) for one in specs.values())
    return "<object>" if holds_specs or schema.get("type") == "object" else "<fields>"


DecisionSchema = Annotated[
    Annotated[FieldSpecs, Tag("<fields>")] | Annotated[ObjectSchema, Tag("<object>")],
    Discriminator(_shape_of),
]


def fields_of(schema: dict[str, FieldSpec] | ObjectSchema) -> tuple[Field, ...]:
    """Raises InvalidInputError for a field whose keys contradict each other."""
    specs = schema.properties if isinstance(schema, ObjectSchema) else schema
    for name in schema.required if isinstance(schema, ObjectSchema) else ():
        if name not in specs:
            raise InvalidInputError(
                f"schema.required names {reprlib.repr(name)}, which is no property. "
                "Add it, or remove it."
            )
    for name in specs:
        if not 0 < len(name) <= MAX_LABEL_LENGTH:
            raise InvalidInputError(
                f"schema has a field named {reprlib.repr(name)}. "
                f"Give a name of 1 to {MAX_LABEL_LENGTH:,} characters."
            )
    return tuple(spec.field(name) for name, spec in specs.items())


def _exact(entry: str, value: float | None, is_whole: bool = False) -> Decimal:
    wanted = "a whole number" if is_whole else f"a number with at most {MAX_DECIMALS} decimals"
    if value is None:
        raise InvalidInputError(f"{entry} is missing. Give {wanted}.")
    # Fifteen digits drop the noise of a computed float, such as 3 * 0.1. Adding 0 unsigns a zero.
    number = Decimal(f"{value + 0:.{MAX_DIGITS}g}")
    if _decimals(number) > (0 if is_whole else MAX_DECIMALS):
        raise InvalidInputError(f"{entry} is {value}. Give {wanted}.")
    return number


def _decimals(number: Decimal) -> int:
    return max(0, -int(number.normalize().as_tuple().exponent))
