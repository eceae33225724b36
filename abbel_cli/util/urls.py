"""Checks servers' addresses and keys, and quotes their words safely."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from abbel_cli.util.errors import UserError
from abbel_cli.util.secrets import declare_secret, variable_in

_LOGIN = re.compile(r"^(\w+://)?+([^/]*|[^/]*:.*)@")
_SECRET_IN_QUERY = re.compile(r"[?&#][\w-]*(key|token|secret|sig|pass|auth|code)[\w-]*=", re.IGNORECASE)


def refuse_secrets(settings: Mapping[str, Any]) -> None:
    """Refuses a setting that holds a secret, since settings are stored and shown. The messages repeat no value."""
    for name, value in settings.items():
        flag = f"--{str(name).replace('_', '-')}"
        if flag.endswith("-url") and (_LOGIN.search(str(value)) or _SECRET_IN_QUERY.search(str(value))):
            raise UserError(
                f"{flag} holds a password or a key, which would be saved with the results; "
                "give the plain URL, and keep the key in an environment variable."
            )
        if flag.endswith("-key-env") and value and not str(value).isidentifier():
            raise UserError(f"{flag} takes the name of an environment variable, not the key; export the key first.")
        if flag.endswith("-key-env") and value:
            declare_secret(str(value))
        elif variable := variable_in(str(value)):
            raise UserError(
                f"{flag} holds the value of {variable}, which would be saved with the results; "
                "have your code read the variable itself."
            )


def check_url(url: str, example: str) -> None:
    if set(url) & set("?#"):
        raise UserError(f"A server's URL cannot have a query; write it like {example}.")
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    raise UserError(f"{url!r} is not a URL; write it like {example}.")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def read_key(variable: str | None) -> str:
    """Returns the key that an environment variable holds; an empty one if no variable is named."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not key:
        raise UserError(f"{variable} is not set; export it with the server's key.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variable} holds a line break or another character that no key has; export it again.")
    return key


def excerpt(text: str, key: str) -> str:
    """Returns a server's words as a message may quote them: short, printable, and without the key however short."""
    text = text.replace(key.split()[-1], "[key]") if key else text
    return "".join(filter(str.isprintable, " ".join(text.split())[:300]))
