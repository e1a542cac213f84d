"""Random JSON Schemas, each with a value that fits it and has its keys in a random order."""

KEYS = ["path", "limit", "offset", "Name", "type", "description", "a", "ab", "xml:lang", "größe x"]
TEXTS = ["", "a b", ' "é"\\\n', "line\n\n", "{x:1}", "[1", "🐈", "\x7f\x01", "</b> <|", "nothing"]
NUMBERS = [0, 7, -3, 1.5, -0.25, 2.0, 1e-07, 3.5e20]
STRINGS = [
    ({"format": "date"}, "2024-02-29"),
    ({"format": "date-time"}, "2025-01-31T23:59:01.5+02:00"),
    ({"format": "time"}, "08:30:00Z"),
    ({"format": "duration"}, "P1DT2H"),
    ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000"),
    ({"format": "email"}, "first.last+tag@example.org"),
    ({"format": "uri"}, "https://example.org/a?b=c#d"),
    ({"format": "hostname"}, "a-b.example"),
    ({"format": "ipv4"}, "192.0.2.255"),
    ({"format": "ipv6"}, "2001:db8::1"),
    ({"format": "colour"}, "red"),
    ({"pattern": "^left$|^right$"}, "right"),
    ({"pattern": r"\d{2}/", "maxLength": 9}, "on 12/3"),
    ({"pattern": r"^(?!\.)[a-z.]+@x$"}, "a.b@x"),
    ({"pattern": r"(^a|b$)"}, "cb"),
    ({"minLength": 2, "maxLength": 3}, "é\n"),
]


def random_arguments(rng):
    """(schema, arguments)"""
    definitions = {}
    schema, value = _object(rng, 2, definitions)
    return schema | {"$defs": definitions}, value


def _shuffled(rng, members):
    return dict(rng.sample(list(members.items()), len(members)))


def _object(rng, depth, definitions):
    cases = {key: _case(rng, depth, definitions) for key in rng.sample(KEYS, rng.randint(1, 4))}
    value = {key: case[1] for key, case in cases.items() if rng.random() < 0.8}
    schema = {
        "type": "object",
        "properties": {key: case[0] for key, case in cases.items()},
        "required": [key for key in value if rng.random() < 0.5],
    }
    match rng.randrange(8):
        case 0:
            schema["additionalProperties"], value["more"] = _case(rng, depth, definitions)
        case 1:
            schema["patternProperties"], value["x-a"] = {"^x-": {"type": "integer"}}, 4
        case 2:
            schema |= {"minProperties": len(value), "maxProperties": len(value)}
        case 3:
            schema = {"type": "object"}
        case 4:
            other = {"properties": {"also": {"type": "boolean"}}, "required": ["also"]}
            schema, value["also"] = {"allOf": [schema, other]}, False
    return schema, _shuffled(rng, value)


def _case(rng, depth, definitions):
    match rng.randrange(13 if depth else 7):
        case 0:
            return {"type": "string"}, rng.choice(TEXTS)
        case 1:
            keywords, text = rng.choice(STRINGS)
            return {"type": "string", **keywords}, text
        case 2:
            bounds = rng.choice([{}, {"minimum": -3}, {"exclusiveMinimum": -4, "maximum": 7}])
            return {"type": "number", **bounds}, rng.choice(
                NUMBERS[: 7 if "maximum" in bounds else 8]
            )
        case 3:
            return {"type": "integer", "minimum": -10, "multipleOf": 5}, rng.choice([-10, 0, 125])
        case 4:
            return {"type": ["boolean", "null"]}, rng.choice([True, False, None])
        case 5:
            values = rng.sample(["x", "a b", 3, 1.5, None, True, [1, "x"], {"b": 1, "a": None}], 3)
            return {"enum": values}, values[0]
        case 6:
            return {}, rng.choice([*TEXTS, *NUMBERS, None, [{"https://k": [None, "s"]}]])
        case 7 | 8:
            return _object(rng, depth - 1, definitions)
        case 9:
            schema, value = _case(rng, depth - 1, definitions)
            count = rng.randrange(3)
            bounds = {"minItems": count, "maxItems": count + 1, "uniqueItems": count < 2}
            return {"type": "array", "items": schema, **rng.choice([{}, bounds])}, [value] * count
        case 10:
            schemas, values = zip(*(_case(rng, 0, definitions) for _ in range(2)), strict=True)
            return {"type": "array", "prefixItems": list(schemas), "items": False}, list(values)
        case 11:
            cases = [_case(rng, depth - 1, definitions) for _ in range(2)]
            return {"anyOf": [schema for schema, _ in cases]}, rng.choice(cases)[1]
    schema, value = _case(rng, depth - 1, definitions)
    definitions[name := f"d{len(definitions)}"] = schema
    return {"$ref": f"#/$defs/{name}", "description": "A part."}, value
