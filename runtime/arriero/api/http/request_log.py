"""Words a request's path and its failure for the log, without the client's text.

An error's message may quote a prompt, a schema or a made-up field, so it is logged whole only
for the kinds of error that never do.
"""

import functools
import re
import traceback
from collections.abc import Iterable
from http import HTTPStatus
from typing import get_args

import pydantic
from pydantic_core.core_schema import ErrorType
from starlette.exceptions import HTTPException
from starlette.routing import compile_path

from arriero import errors
from arriero.api.http.bodies import Body
from arriero.api.pooling.errors import PoolingRequestError
from arriero.net.http_error import HttpError
from arriero.net.log_text import GAP, MAX_PATH, cut

_MAX_REASON = 300
_WITHOUT_CLIENT_TEXT = (
    *(errors.PromptTooLongError, errors.OverloadedError, errors.UnavailableError),
    *(HttpError, PoolingRequestError),
)
_STATUS_REASONS = {401: "The API key is missing or wrong", 405: "The route takes another method"}
_CONSTRAINTS = {  # What pydantic's messages may quote: our own limits, and counts.
    *("ge", "gt", "le", "lt", "max_length", "min_length", "actual_length", "field_type"),
    *("expected", "pattern", "class_name", "discriminator"),
}


class RouteNames:
    def __init__(self, routes: Iterable[str]) -> None:
        self._plain = frozenset(routes)
        self._patterns = [compile_path(route)[:2] for route in self._plain if "{" in route]

    def of(self, path: str) -> str | None:
        """A route's parameters stay as placeholders, as an id may give access to a conversation."""
        if path in self._plain:
            return path
        return next((name for pattern, name in self._patterns if pattern.match(path)), None)


def failure_reason(error: Exception) -> str:
    if isinstance(error, _WITHOUT_CLIENT_TEXT):
        reason = str(error)
    elif isinstance(error, HTTPException):
        wording = _STATUS_REASONS.get(error.status_code) or _our_words(error, error.detail)
        reason = wording or HTTPStatus(error.status_code).phrase
    elif isinstance(error, errors.RequestError):
        if isinstance(error.__context__, pydantic.ValidationError):
            wording = _invalid_field(error.__context__)
        else:
            wording = _our_words(error, str(error))
        is_template = isinstance(error, errors.ChatTemplateError)
        reason = wording or ("The chat template failed" if is_template else "Invalid request")
        if error.param and not reason.startswith(field := _field_path(error.param)):
            reason = f"{field}: {reason}"
    elif isinstance(error, errors.ArrieroError):
        reason = _our_words(error, str(error)) or "Generation failed"
    else:
        reason = f"Internal error ({type(error).__name__})"
    return cut(" ".join(reason.split()), _MAX_REASON)


def _our_words(error: BaseException, message: str) -> str:
    """The parts of the message that are literals of the function that raised it.

    So every error has a reason in the log, and no `raise` has to be trusted with what it quotes.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    constants = frames[-1].f_code.co_consts if frames else ()
    phrases = [each for each in constants if isinstance(each, str) and " " in each.strip()]
    if not phrases:
        return ""
    pattern = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    parts = re.split(f"({pattern})", message[:4096])  # Ours are at the odd places.
    if len(parts) == 1:
        return ""
    return "".join(part if at % 2 or part in ("", ".") else GAP for at, part in enumerate(parts))


def _invalid_field(error: pydantic.ValidationError) -> str:
    first = error.errors(include_url=False, include_input=False)[0]
    details = first.get("ctx", {})
    if first["type"] == "extra_forbidden":
        return "Not supported"
    if isinstance(cause := details.get("error"), BaseException):
        return _our_words(cause, str(cause))
    is_safe = first["type"] in get_args(ErrorType) and details.keys() <= _CONSTRAINTS
    return first["msg"] if is_safe else first["type"]


def _field_path(param: str) -> str:
    """Keeps the names that the APIs define, and places in lists."""
    names = (part for part in re.split(r"[.\[\]]", param[:MAX_PATH]) if part)
    known = _field_names()
    return ".".join(n if n in known or re.fullmatch("[0-9]{1,4}", n) else "?" for n in names)


@functools.cache
def _field_names() -> frozenset[str]:
    names: set[str] = set()
    bodies = [Body]
    for body in bodies:
        bodies += body.__subclasses__()
        names |= {field.alias or name for name, field in body.model_fields.items()}
        names |= body.ignored_defaults.keys()
    return frozenset(names)
