"""What pydantic and zod write for everyday types is enforced, whether or not it is strict."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from arriero.errors import RequestError
from tests.support.grammars import allowed_values

ID = "9b2f1c3e-5a4d-4e6f-8a7b-0c1d2e3f4a5b"


class Wool(enum.Enum):
    FINE = "fine"
    COARSE = "coarse"


class Llama(BaseModel):
    kind: Literal["llama"] = "llama"
    load: int


class Herd(BaseModel):
    kind: Literal["herd"] = "herd"
    members: "list[Animal]"


class Mule(BaseModel):
    kind: Literal["mule", "hinny"]


Animal = Annotated[Llama | Herd, Field(discriminator="kind")]
Herd.model_rebuild()
LLAMA = {"kind": "llama", "load": 3}

PYDANTIC = {
    "bool": (bool, True, 1),
    "any": (dict[str, Any], {"a": [None]}, []),
    "optional": (int | None, None, "1"),
    "literal": (Literal["a", 2, None], 2, "b"),
    "enum": (Wool, "fine", "silk"),
    "positive": (pydantic.PositiveInt, 1, 0),
    "int64": (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], -(2**62), 2**63),
    "uint64": (Annotated[int, Field(ge=0, lt=2**64)], 2**62, 2**64),
    "18 digits": (Annotated[int, Field(ge=0, le=10**18 - 1)], 10**17, 10**18),
    "far minimum": (Annotated[int, Field(gt=10**18)], 2 * 10**18, 10**18),
    "probability": (Annotated[float, Field(ge=0, le=1)], 0.5, 1.5),
    "multiple": (Annotated[int, Field(multiple_of=5)], 15, 16),
    "decimal": (decimal.Decimal, "1.50", None),
    "fraction": (fractions.Fraction, "1/2", None),
    "length": (Annotated[str, Field(min_length=2, max_length=3)], "añó", "a"),
    "bytes": (bytes, "abc", 1),
    "base64": (pydantic.Base64Str, "YQ==", 1),
    "secret": (pydantic.SecretStr, "x", 1),
    "path": (pathlib.Path, "/a/b", 1),
    "file": (pydantic.FilePath, "a.txt", 1),
    "regex": (re.Pattern, "a+", 1),
    "json": (pydantic.Json[list[int]], "[1]", 1),
    "url": (pydantic.HttpUrl, "https://a.example/b", "not a url"),
    "dsn": (pydantic.PostgresDsn, "postgres://a/b", ""),
    "uuid": (uuid.UUID, ID, "9b2f"),
    "uuid4": (pydantic.UUID4, ID, ID.replace("-4e", "-1e")),
    "ipv4": (ipaddress.IPv4Address, "10.0.0.1", "10.0.0.256"),
    "ip": (pydantic.IPvAnyAddress, "::1", "here"),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8", 8),
    "date": (datetime.date, "2024-02-10", "2024-13-10"),
    "datetime": (datetime.datetime, "2024-02-10T10:00:00Z", "today"),
    "duration": (datetime.timedelta, "PT5M", "5 min"),
    "tuple": (tuple[int, str], [1, "a"], [1, 2]),
    "list": (Annotated[list[int], Field(min_length=1)], [1, 1], []),
    "deque": (collections.deque[int], [1], ["a"]),
    "set of enum": (set[Wool], ["coarse", "fine"], ["fine", "fine"]),
    "set of bool": (frozenset[bool], [True, False], [True, True]),
    "dict": (Annotated[dict[str, int], Field(min_length=1)], {"a": 1}, {}),
    "enum keys": (dict[Wool, Llama], {"coarse": LLAMA}, {"silk": LLAMA}),
    "int enum keys": (dict[enum.IntEnum("Rank", "LEAD REAR"), int], {"2": 1}, {"3": 1}),
    "literal keys": (dict[Literal["a", "b"], int], {"b": 1}, {"b": "1"}),
    "uuid keys": (dict[uuid.UUID, int], {ID: 1}, {"a": 1}),
    "short keys": (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
    "union": (Llama | Mule, {"kind": "hinny"}, {"kind": "cow"}),
    "tagged": (Animal, LLAMA, {"load": 3}),
    "recursive": (Herd, {"members": [{"kind": "herd", "members": [LLAMA]}]}, {"members": [{}]}),
    "union of unions": (Annotated[Animal | Mule, Field(discriminator="kind")], LLAMA, {"load": 3}),
    "annotated": (Annotated[int, Field(deprecated=True, examples=[{"$ref": 1}])], 1, "1"),
}


def text(pattern=None, **more):
    return {"type": "string", **more} | ({"pattern": pattern} if pattern else {})


def closed(**properties):
    more = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **more}


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": NUMBER}


NUMBER = {"type": "number"}
FLOAT32, FLOAT64 = 3.4028234663852886e38, 1.7976931348623157e308
EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"
DURATION = r"^P(?:\d+W|(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"
HOST = r"^(?=.{1,253}$)[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.[a-z]{1,63})*$"

# In the shapes that zod 4 and zod-to-json-schema write, with shorter patterns.
ZOD = {
    "int": ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, 2**53 - 1, 2**53),
    "bigint": ({"type": "integer", "format": "int64"}, 2**70, 0.5),
    "float32": (NUMBER | {"minimum": -FLOAT32, "maximum": FLOAT32}, -1.5, "1"),
    "float64": (NUMBER | {"minimum": -FLOAT64, "maximum": FLOAT64}, 1e300, "1"),
    "email": (text(EMAIL, format="email"), "a.b@c.org", "a..b@c.org"),
    "duration": (text(DURATION, format="duration"), "P1DT2H", "P1DT"),
    "hostname": (text(HOST, format="hostname"), "a-b.org", "a" + ".bcd" * 70),
    "password": (text(r"^(?=.*\d)(?=.*[A-Z])(?!.*\s).{4,}$"), "a1Bc", "a1bc"),
    "reserved": (text(r"^(?!admin$|root$)[a-z]+$"), "admins", "root"),
    "not blank": (text(r"^(?!\s*$).+"), " é", "  "),
    "cuid2": (text("^[0-9a-z]+$", format="cuid2"), "a1", "A"),
    "base64": (text("^$|^(?:[0-9a-zA-Z+/]{4})*$", format="base64"), "YWJj", "YWJ"),
    "jwt": (text(format="jwt"), "a.b.c", 1),
    "emoji": (text(r"^(?=[\s\S]*\p{Emoji})\p{Extended_Pictographic}+$"), "🦙", "a"),
    "affixes": (text(allOf=[{"pattern": r"^a\-"}, {"pattern": r"\.\é$"}]), "a-b.é", "a-b.e"),
    "record": (record(text()), {"a": 1}, {"a": "1"}),
    "enum record": (record(text(enum=["a"])) | {"required": ["a"]}, {"a": 1}, {"a": 1, "b": 1}),
    "number record": (record(text(r"^-?\d+$")), {"-1": 1}, {"a": 1}),
    "narrow record": (record(text("^a", minLength=2)), {"ab": 1}, {"a": 1}),
    "tuple": ({"type": "array", "items": [text()], "additionalItems": NUMBER}, ["a", 1], [1]),
    "optional": ({"anyOf": [{"not": {}}, text()]}, "a", None),
    "never": ({"type": "object", "properties": {"a": {"not": {}}}}, {}, {"a": 1}),
    "nullable": (text(nullable=True), None, 1),
    "positive": (NUMBER | {"minimum": 0, "exclusiveMinimum": True}, 1, 0),
    "xor": ({"oneOf": [text(), NUMBER]}, 1, None),
    "tagged": ({"oneOf": [closed(k=text(const=k)) for k in "ab"]}, {"k": "b"}, {"k": "c"}),
}


def pydantic_case(kind, valid, invalid):
    schema = pydantic.create_model("Model", it=(kind, ...)).model_json_schema()
    return schema, {"it": valid}, {"it": invalid}


def zod_case(schema, valid, invalid):
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return closed(it=schema) | draft, {"it": valid}, {"it": invalid}


@pytest.mark.parametrize(
    ("make", "case"),
    [pytest.param(pydantic_case, case, id=f"pydantic {name}") for name, case in PYDANTIC.items()]
    + [pytest.param(zod_case, case, id=f"zod {name}") for name, case in ZOD.items()],
)
def test_an_everyday_type_is_enforced(make, case):
    schema, valid, invalid = make(*case)
    for strict in (False, True):
        assert allowed_values(schema, [valid, invalid], strict) == [valid]


def test_a_set_of_any_texts_is_a_list_unless_it_is_strict():
    schema, valid, invalid = pydantic_case(Annotated[set[str], Field(max_length=2)], ["a"], [1])
    assert allowed_values(schema, [valid, invalid, {"it": list("abc")}]) == [valid]
    with pytest.raises(RequestError, match="uniqueItems, at the property it;"):
        allowed_values(schema, [], strict=True)
