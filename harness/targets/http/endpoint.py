"""A target's URL: where to send, with which secrets, and the settings after its `#`."""

import html
import json
import os
import re
from base64 import b64encode
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

from harness.errors import InputError
from harness.util.target_names import is_url

KEY_VARIABLE = "HARNESS_API_KEY"
DEFAULT_TOKENS = range(300, 1000)
"""Above the special and byte tokens of most vocabularies, and inside even a toy one."""

_SETTINGS = ("model", "tokens", "seed", "prefill", "reference", "disposable")
_FORMS = "model=NAME, tokens=FIRST-LAST, seed=N, prefill=URL, reference=URL and disposable=yes"
_LONGEST_QUOTE = 300
_SECRET_PART = 8
_SHORTEST_SECRET = 4
"""Of a user's name or a value in the query, which may or may not be one. To hide `1` would garble every message."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    base: str
    """What comes before `/completions`. It holds no secret."""
    model: str | None = None
    tokens: range = DEFAULT_TOKENS
    seed: int | None = None
    query: str = field(default="", repr=False)
    authorization: str | None = field(default=None, repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    key_variable: str = KEY_VARIABLE
    prefill: "Endpoint | None" = None
    """If this is the decode server of a pair: the other."""
    reference: "Endpoint | None" = None
    """An aggregated server with the same model."""
    disposable: bool = False
    """The user's word that the servers may be paused, crashed or left with a poisoned cache."""

    def quoted(self, text: str) -> str:
        """Quote a server's words, which may repeat what we sent, as one short line without secrets."""
        text = text[: 8 * _LONGEST_QUOTE]
        letters = [c if c.isprintable() else " " for c in text]
        for secret in self.secrets:
            # A server may cut a secret short, so any long part of one counts.
            size = min(len(secret), _SECRET_PART)
            for start in range(len(text) - size + 1):
                if text[start : start + size] in secret:
                    letters[start : start + size] = "\0" * size
        line = " ".join(re.sub("\0+", "***", "".join(letters)).split())
        return line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}..."


def parse_endpoint(url: str, key_variable: str = KEY_VARIABLE) -> Endpoint:
    """Parse a URL. An InputError never repeats it, since a malformed one may have its password anywhere."""
    try:
        parts = urlsplit(url)
        valid = bool(parts.hostname) and parts.port != 0 and "@" not in parts.path
        (parts.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid:
        raise InputError("the target's URL needs the form http://HOST[:PORT][/PATH][#model=NAME]")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")
    if "v1" not in path.split("/"):
        path += "/v1"
    settings = dict(parse_qsl(parts.fragment.replace("+", "%2B"), keep_blank_values=True))
    if not (settings.keys() <= set(_SETTINGS) and all(settings.values())):
        raise InputError(f"after `#`, the target's URL takes {_FORMS}, joined by `&`")
    if settings.get("disposable", "no") not in ("yes", "no"):
        raise InputError("in the target's URL, disposable takes yes or no")
    prefill, reference = (_other_server(settings, name) for name in ("prefill", "reference"))

    key = os.environ.get(key_variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{key_variable} holds a character that an HTTP header cannot")
    authorization, secrets = f"Bearer {key}" if key else None, [key, parts.query]
    possible = [unquote(parts.username or ""), *(value or name for name, value in parse_qsl(parts.query, True))]
    if parts.username or parts.password:
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        basic = b64encode(f"{user}:{password}".encode()).decode()
        authorization = f"Basic {basic}"
        secrets += [basic, password or user]
    secrets += [value for value in possible if len(value) >= _SHORTEST_SECRET]
    return Endpoint(
        f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}",
        settings.get("model"),
        _token_range(settings["tokens"]) if "tokens" in settings else DEFAULT_TOKENS,
        _number(settings["seed"], "seed") if "seed" in settings else None,
        parts.query,
        authorization,
        tuple({spelling for secret in secrets if secret for spelling in _spellings(secret)}),
        key_variable,
        prefill,
        reference,
        settings.get("disposable") == "yes",
    )


def _other_server(settings: dict[str, str], name: str) -> Endpoint | None:
    """Each server has a key of its own, so that none is sent where it was not meant to go."""
    if name not in settings:
        return None
    url, key_variable = settings[name], f"HARNESS_{name.upper()}_API_KEY"
    if not is_url(url) or set(url) & set("@?#"):
        raise InputError(f"in the target's URL, {name} takes http://HOST[:PORT][/PATH]; put its key in {key_variable}")
    return replace(parse_endpoint(url, key_variable), model=settings.get("model"))


def _spellings(secret: str) -> list[str]:
    """Spell a secret in each way that it may come back: in JSON, a traceback, a URL or a page."""
    in_json = json.dumps(secret)[1:-1]
    in_urls = [quote(secret), quote_plus(secret)]
    return [secret, in_json, in_json.replace("/", "\\/"), repr(secret)[1:-1], *in_urls, html.escape(secret)]


def _token_range(text: str) -> range:
    first, _, last = text.partition("-")
    tokens = range(_number(first, "tokens"), _number(last, "tokens") + 1)
    if len(tokens) < 2:
        raise InputError("in the target's URL, tokens=FIRST-LAST must span at least two ids")
    return tokens


def _number(text: str, setting: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 9):
        form = "tokens=FIRST-LAST takes whole numbers" if setting == "tokens" else "seed=N takes a whole number"
        raise InputError(f"in the target's URL, {form} of at most 9 digits")
    return int(text)
