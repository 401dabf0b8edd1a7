"""What `--target` was given, as far as it can be told without loading any target."""

import re

_URL_SETTINGS = re.compile("#(model|tokens|seed)=.*")


def is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def target_label(target: str) -> str:
    """What messages and logs call the target: a URL loses its credentials and its query, where secrets may be."""
    scheme, slashes, rest = target.partition("://")
    if not (slashes and scheme.isalpha()):
        return target
    # A model's name may hold an `@`, and a password that was not escaped may hold anything.
    settings = _URL_SETTINGS.search(rest)
    address = rest[: settings.start()] if settings else rest
    address = re.sub(r"^([^/?@]*/[^?@]*)\?.*", r"\1", address, flags=re.DOTALL).rpartition("@")[2].partition("?")[0]
    return f"{scheme}://{address}{settings[0] if settings else ''}"
