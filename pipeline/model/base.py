"""Types and errors that need no other module."""

import re
from collections.abc import Mapping
from typing import Any

Json = dict[str, Any]
Printable = Mapping[str, Any]  # a document or an event, for code that only shows it

# What reading a wrongly shaped JSON value raises.
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)


class Fault(Exception):
    """Something outside the program failed. Shown without a traceback; exit status 1."""

    exit_status = 1


class InputError(Fault):
    """The user can fix this. The message names the place, the cause and the fix."""

    exit_status = 2


def describe_malformed(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"the field {error} is missing"
    if isinstance(error, TypeError | AttributeError):
        return f"a field has the wrong type ({error})"
    return str(error)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def some(names: list[str], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(map(clip, names[:most])) + (f" and {rest} more" if rest > 0 else "")


def clip(text: str, most: int = 500) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def without_addresses(text: str) -> str:
    """Errors name endpoints and accounts. Those stay in the log of the process that met them."""
    return re.sub(r"(https?://|arn:aws)\S*[^\s:,;]", "<address>", text)


def printable(text: str) -> str:
    """Text from a cluster must not move a terminal's cursor or forge a line."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    )


def bump[K](counts: dict[K, int], key: K, step: int) -> None:
    if total := counts.get(key, 0) + step:
        counts[key] = total
    else:
        del counts[key]


# Makes a NamedTuple from all of its fields, three times as fast as calling its class. That counts with thousands.
make = tuple.__new__
