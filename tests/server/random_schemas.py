"""Seeded random JSON schemas, each of which has a value and can be enforced."""

from collections.abc import Callable
from random import Random
from typing import Any

Schema = dict[str, Any]

KEYS = ["name", "id", "größe", "名前", "a b", "x_1", "émoji😀", "items", "type", "a/b", "Z"]
ODD_KEYS = ['say "hi"', "back\\slash", "line\nbreak", ""]
VALUES = ["red", "grün", "", 'a "b"', "1", "null", 0, -7, 2.5, True, None, [1, "a"], {"k": [None]}]
PATTERNS = [
    r"^[a-z]{2,5}$",
    r"^\d{3}-\d{2,}$",
    r"^(ab|c)+\.[A-F0-9]?$",
    r"^[^aeiou]{1,4}$",
    r"^id_[a-z]{0,3}$",
    r"^[α-ω]+é$",
    r'^"\w+"\\$',
    r"^a$|^b+$",
    r"^(?:\S\s?){1,3}x*?$",
    r"[-+]?\d",
    r"^x(ab+)?(cd{1,2})*$",
]
FORMATS = ["date", "time", "date-time", "email", "ipv4", "ipv6", "uuid", "uri", "color"]


class Maker:
    def __init__(self, seed: int, keys: list[str]) -> None:
        self.random = Random(seed)
        self.keys = keys
        self.definitions: Schema = {}

    def any(self, depth: int) -> Schema:
        leaves: list[Callable[[], Schema]] = [self.string, self.number, self.integer, self.listed]
        nested = [self.record, self.array, self.choice, self.reference, self.tree, self.map]
        nested += [self.record, self.tagged_union, self.merged]
        if depth > 0 and self.random.random() < 0.7:
            return self.random.choice(nested)(depth - 1)
        return self.random.choice(leaves)()

    def string(self) -> Schema:
        least = self.random.choice([0, 0, 1, 3, 12])
        options: list[Schema] = [
            {},
            {"type": ["string", "null"]},
            {"minLength": least},
            {"minLength": least, "maxLength": least + self.random.choice([0, 2, 200])},
            {"pattern": self.random.choice(PATTERNS)},
            {"pattern": self.random.choice(PATTERNS)},
            {"pattern": "^[A-Z]+$", "maxLength": 3},
            {"format": self.random.choice(FORMATS)},
        ]
        return {"type": "string"} | self.random.choice(options)

    def bounds(self, low: float, high: float) -> Schema:
        lower = self.random.choice(["minimum", "exclusiveMinimum", None])
        upper = self.random.choice(["maximum", "exclusiveMaximum", None])
        return {name: value for name, value in [(lower, low), (upper, high)] if name}

    def integer(self) -> Schema:
        low = self.random.choice([-(10**12), -128, -1, 0, 0.5, 1, 97])
        if self.random.random() < 0.2:
            return {"type": "integer", "minimum": low, "maximum": low + 99, "multipleOf": 7}
        return {"type": "integer"} | self.bounds(low, low + self.random.choice([2, 11, 70000]))

    def number(self) -> Schema:
        low = self.random.choice([-273.15, -1, 0, 1e-9, 0.25, 1000])
        width = self.random.choice([1e-7, 0.001, 1, 1e6])
        return {"type": "number"} | self.bounds(low, low + width)

    def listed(self) -> Schema:
        options: list[Schema] = [
            {"enum": self.random.sample(VALUES, 3)},
            {"const": self.random.choice(VALUES)},
            {"type": "string", "enum": ["red", 1, "grün", "yellow"], "maxLength": 4},
            {"type": self.random.choice(["boolean", "null"])},
        ]
        return self.random.choice(options)

    def record(self, depth: int) -> Schema:
        keys = self.random.sample(self.keys, self.random.randint(1, 4))
        return {
            "type": "object",
            "properties": {key: self.any(depth) for key in keys},
            "required": [key for key in keys if self.random.random() < 0.7],
            "additionalProperties": self.random.random() < 0.3,
        }

    def map(self, depth: int) -> Schema:
        return {"type": "object", "additionalProperties": self.any(depth), "maxProperties": 1}

    def array(self, depth: int) -> Schema:
        least = self.random.randint(0, 3)
        schema = {"type": "array", "items": self.any(depth), "minItems": least}
        if self.random.random() < 0.3:
            schema["prefixItems"] = [self.any(0), self.any(0)]
        return schema | self.random.choice([{}, {"maxItems": least + self.random.randint(0, 2)}])

    def choice(self, depth: int) -> Schema:
        return {"anyOf": [self.any(depth) for _ in range(self.random.randint(1, 3))]}

    def tagged_union(self, depth: int) -> Schema:
        ways = [self.record(depth) for _ in range(2)]
        for tag, way in zip("AB", ways, strict=True):
            way["properties"]["kind"] = {"const": tag}
            way["required"].append("kind")
        return {"oneOf": ways}

    def merged(self, depth: int) -> Schema:
        first = {"properties": {"n": {"type": "integer", "minimum": 5}, "v": self.any(depth)}}
        second = {"type": "object", "properties": {"n": {"maximum": 9}}, "required": ["n", "v"]}
        return {"allOf": [self.define(first), second]}

    def define(self, schema: Schema) -> Schema:
        name = f"Def {len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name.replace(' ', '%20')}"}

    def reference(self, depth: int) -> Schema:
        return self.define(self.any(depth))

    def tree(self, depth: int) -> Schema:
        node: Schema = {"type": "object", "required": ["value", "next"]}
        itself = self.define(node)
        ways: list[Schema] = [
            {"anyOf": [itself, {"type": "null"}]},
            {"type": "array", "items": itself, "maxItems": 2},
        ]
        node["properties"] = {"value": self.any(depth), "next": self.random.choice(ways)}
        return itself


def random_schema(seed: int) -> Schema:
    maker = Maker(seed, KEYS + ODD_KEYS)
    return maker.any(3) | {"$defs": maker.definitions}


def random_parameters(seed: int) -> Schema:
    """Of a tool, whose keys every markup can write."""
    maker = Maker(seed, KEYS)
    return maker.record(2) | {"$defs": maker.definitions}


def damaged(schema: Any, random: Random) -> Any:
    """The schema with some of its keywords and values replaced by others."""
    keywords = ["type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const", "pattern", "items"]
    keywords += ["minimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "not"]
    keywords += ["minItems", "maxItems", "prefixItems", "required", "properties", "format"]
    keywords += ["patternProperties", "propertyNames", "minProperties", "additionalProperties"]
    values = [*VALUES, *PATTERNS, [], {}, "#", "#/$defs", "#/", "object", 1e308, -1e308, 2**63]
    values += [2**24, 129, 1e-320, False, {"$ref": "#"}, [{"$ref": "#"}], {"^a": {}}, "\0"]
    values += ["".join(random.choices("a()[]{}|*+?^$\\.-,0129:", k=random.randint(1, 12)))]
    if random.random() < 0.02:
        return random.choice(values)
    if isinstance(schema, list):
        return [damaged(item, random) for item in schema]
    if not isinstance(schema, dict):
        return schema
    extra = {random.choice(keywords): random.choice(values)} if random.random() < 0.2 else {}
    return {key: damaged(value, random) for key, value in schema.items()} | extra
