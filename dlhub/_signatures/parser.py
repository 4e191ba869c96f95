"""The signature language's parser. Nothing in a signature is ever evaluated as Python."""

import codecs
import re
from dataclasses import replace
from typing import NamedTuple, NoReturn

from dlhub._base.dtypes import INT, SCALARS, UINT, DType, parse_dtype
from dlhub._base.errors import ArgumentError, suggestion
from dlhub._base.limits import MAX_PARAMETERS, MAX_RANK, MAX_SIGNATURE_LENGTH, MAX_SIZE_TERMS
from dlhub._signatures.scalars import SCALAR_TYPES, checked_scalar
from dlhub._signatures.signature import (
    ANY_SIZE,
    Access,
    Axes,
    Default,
    Dimension,
    Kind,
    Parameter,
    Signature,
    Strides,
)
from dlhub._signatures.sizes import EXTREMES, PRECEDENCE, Arithmetic, Size, variables

_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
      | (?P<word>[^\W\d]\w*)
      | (?P<string>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")
      | (?P<mark>//|\S)""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})""")
_DTYPE_VARIABLE = re.compile(r"[A-Z]([A-Za-z_]*|[0-9])")
_MODIFIERS: dict[str, tuple[str, object]] = {
    "out": ("access", Access.OUT),
    "inout": ("access", Access.INOUT),
    "strided": ("strides", Strides.STRIDED),
    "pitched": ("strides", Strides.PITCHED),
    "cpu": ("on_host", True),
}
_PLAIN_KINDS = {"str": Kind.STR, "stream": Kind.STREAM, "any": Kind.ANY}
_CONSTANTS: dict[str, Default] = {"true": True, "false": False, "none": None}
_MAX_DIGITS = 20


def parse_signature(text: str) -> Signature:
    if len(text) > MAX_SIGNATURE_LENGTH:
        raise ArgumentError(
            f"a signature may have {MAX_SIGNATURE_LENGTH} characters, got {len(text)}. "
            "Shorten its names"
        )
    signature = Signature(tuple(_Parser(text).parameters()))
    _check_names(signature)
    return signature


class _Token(NamedTuple):
    """A word, number or mark of a signature, and where it starts."""

    kind: str | None
    text: str
    start: int


class _Parser:
    """A recursive-descent parser of one signature."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [_Token(m.lastgroup, m[0], m.start()) for m in _TOKEN.finditer(text)]
        self.tokens.append(_Token("end", "", len(text)))
        self.position = 0
        self.terms = 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def take(self) -> _Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def accept(self, text: str) -> bool:
        found = self.next.text.lower() == text
        self.position += found
        return found

    def expect(self, text: str, wanted: str) -> None:
        if not self.accept(text):
            self.unexpected(wanted)

    def word(self, wanted: str) -> _Token:
        if self.next.kind != "word":
            self.unexpected(wanted)
        return self.take()

    def unexpected(self, wanted: str) -> NoReturn:
        found = repr(self.next.text[:40]) if self.next.text else "the end"
        self.fail(f"expected {wanted}, got {found}", self.next)

    def fail(self, problem: str, token: _Token) -> NoReturn:
        start = max(token.start - 60, 0)
        excerpt = re.sub(r"\s", " ", self.text[start : token.start + 30])
        raise ArgumentError(f"signature: {problem}\n  {excerpt}\n  {' ' * (token.start - start)}^")

    def parameters(self) -> list[Parameter]:
        parameters: list[Parameter] = []
        while self.next.kind != "end":
            if len(parameters) == MAX_PARAMETERS:
                self.fail(f"a kernel may have {MAX_PARAMETERS} parameters", self.next)
            parameters.append(self.parameter())
            if self.next.kind != "end":
                self.expect(",", "',' before the next parameter")
        return parameters

    def parameter(self) -> Parameter:
        words = [self.word("a parameter, such as 'x: float32[n]'")]
        while self.next.kind == "word":
            words.append(self.take())
        *modifiers, name = words
        self.expect(":", f"':' and a type after {name.text}, as in '{name.text}: float32[n]'")
        parameter = self.modified(self.typed(name.text), modifiers)
        if self.accept("|"):
            self.expect("none", "'None' after '|'")
            parameter = replace(parameter, optional=True)
        return self.with_default(parameter) if self.accept("=") else parameter

    def modified(self, parameter: Parameter, modifiers: list[_Token]) -> Parameter:
        fields: dict[str, object] = {}
        for token in modifiers:
            word = token.text.lower()
            if word not in _MODIFIERS:
                hint = suggestion(word, _MODIFIERS)
                self.fail(f"{word!r} is not one of {', '.join(_MODIFIERS)}.{hint}", token)
            if parameter.kind is not Kind.ARRAY:
                self.fail(f"only an array can be {word}; a 0-d one is written 'float32[]'", token)
            field, value = _MODIFIERS[word]
            if field in fields:
                self.fail(f"{word!r} repeats or contradicts the word before it; keep one", token)
            fields[field] = value
        return replace(parameter, **fields)  # type: ignore[arg-type]

    def typed(self, name: str) -> Parameter:
        token = self.word(f"a type for {name}, such as 'float32[n]', 'int32' or 'str'")
        dtype = parse_dtype(token.text)
        if self.accept("["):
            if dtype is None and not _DTYPE_VARIABLE.fullmatch(token.text):
                self.unknown_dtype(token)
            return Parameter(name, Kind.ARRAY, dtype or token.text, self.shape())
        if token.text.lower() in _PLAIN_KINDS:
            return Parameter(name, _PLAIN_KINDS[token.text.lower()])
        if dtype is None and not _DTYPE_VARIABLE.fullmatch(token.text):
            self.unknown_dtype(token)
        if dtype not in SCALAR_TYPES:
            self.fail(
                f"a scalar must be a bool, an integer or a float of 16 to 64 bits, got "
                f"{token.text}. For an array write '{token.text}[n]'",
                token,
            )
        return Parameter(name, Kind.SCALAR, dtype)

    def unknown_dtype(self, token: _Token) -> NoReturn:
        hint = suggestion(token.text.lower(), [*SCALARS, *_PLAIN_KINDS])
        self.fail(f"unknown dtype {token.text!r}.{hint} A dtype variable is written like T", token)

    def shape(self) -> tuple[Dimension, ...]:
        dimensions: list[Dimension] = []
        while not self.accept("]"):
            start = self.next
            dimensions.append(self.dimension())
            if len(dimensions) > MAX_RANK:
                self.fail(f"an array may have {MAX_RANK} axes", start)
            if sum(isinstance(dimension, Axes) for dimension in dimensions) > 1:
                self.fail("a shape may have one '*'; name the other axes", start)
            if self.next.text != "]":
                self.expect(",", "',' or ']' after a size")
        return tuple(dimensions)

    def dimension(self) -> Dimension:
        if self.accept("*"):
            return Axes(self.word("a name after '*', as in '*s'").text)
        start, self.terms = self.next, 0
        size = self.size(level=1)
        if isinstance(size, Arithmetic) and ANY_SIZE in variables(size):
            self.fail("'_' is any size and can't be computed with; give it a name", start)
        return size

    def size(self, level: int) -> Size:
        left = self.term()
        while PRECEDENCE.get(self.next.text, 0) >= level:
            token = self.take()
            right = self.size(PRECEDENCE[token.text] + 1)
            if token.text == "//" and right == 0:
                self.fail("a size can't be divided by zero", token)
            left = Arithmetic(token.text, left, right)
        return left

    def term(self) -> Size:
        self.terms += 1
        if self.terms > MAX_SIZE_TERMS:
            self.fail(f"a size may have {MAX_SIZE_TERMS} terms and brackets", self.next)
        if self.accept("("):
            size = self.size(level=1)
            self.expect(")", "')'")
            return size
        if self.next.kind == "number" and self.next.text.isdigit():
            if len(self.next.text) > _MAX_DIGITS or int(self.next.text) >= 2**63:
                self.fail("a size must be below 2**63", self.next)
            return int(self.take().text)
        name = self.word("a size: a whole number, a name, '_' or '*name', with + - * //").text
        if name.lower() not in EXTREMES or not self.accept("("):
            return name
        left = self.size(level=1)
        self.expect(",", f"',' and a second size in {name}(...)")
        right = self.size(level=1)
        self.expect(")", "')'")
        return Arithmetic(name.lower(), left, right)

    def with_default(self, parameter: Parameter) -> Parameter:
        start = self.next
        value = self.literal()
        if value is None:
            return replace(parameter, optional=True)
        if parameter.kind in (Kind.ARRAY, Kind.STREAM):
            self.fail(f"the only default for {parameter.type_text} is None", start)
        if parameter.kind is Kind.STR and not isinstance(value, str):
            self.fail(f"the default of {parameter.name} must be a quoted string", start)
        if isinstance(parameter.dtype, DType):
            try:
                value = checked_scalar(f"the default of {parameter.name}", parameter.dtype, value)
            except ArgumentError as error:
                self.fail(str(error), start)
        return replace(parameter, default=value)

    def literal(self) -> Default:
        if self.next.kind == "string":
            quoted = self.take().text[1:-1]
            return _ESCAPE.sub(lambda match: codecs.decode(match[0], "unicode_escape"), quoted)
        if self.next.text.lower() in _CONSTANTS:
            return _CONSTANTS[self.take().text.lower()]
        sign = -1 if self.accept("-") else 1
        if self.next.kind != "number" and self.next.text.lower() != "inf":
            self.unexpected("a default: a number, a quoted string, True, False or None")
        text = self.take().text
        return sign * (int(text) if text.isdigit() and len(text) <= _MAX_DIGITS else float(text))


def _check_names(signature: Signature) -> None:
    """Each name has one meaning, except that an integer parameter may serve as a size."""
    meanings: dict[str, str] = {}

    def declare(name: str, meaning: str) -> None:
        if name != ANY_SIZE and meanings.setdefault(name, meaning) != meaning:
            raise ArgumentError(
                f"signature: {name} is both {meanings[name]} and {meaning}. Rename one of them"
            )

    seen = set()
    for parameter in signature:
        if parameter.name in seen:
            raise ArgumentError(f"signature: two parameters are named {parameter.name}. Rename one")
        seen.add(parameter.name)
        if parameter.kind is Kind.SCALAR and isinstance(parameter.dtype, DType):
            is_integer = parameter.dtype.code in (INT, UINT)
            declare(parameter.name, "a size" if is_integer else f"a {parameter.dtype} parameter")
        if isinstance(parameter.dtype, str):
            declare(parameter.dtype, "a dtype")
        for dimension in parameter.shape:
            if isinstance(dimension, Axes):
                declare(dimension.name, "a run of axes")
            else:
                for name in variables(dimension):
                    declare(name, "a size")
