"""One HTML file with its styles, scripts and data inside."""

import gzip
import hashlib
import json
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from harness.checks.history import History
from harness.checks.verdict import Verdict
from harness.events.log import EventLog
from harness.view.data import page_data

_SCRIPTS = ("draw", "model", "summary", "latency", "load", "timeline", "sequence", "main")
_COMPRESS_FROM = 500_000
"""Characters of JSON."""


def page(logs: Sequence[EventLog], names: Sequence[str], verdict: Verdict, report: str | None = None) -> str:
    """The page of one log or two. `report` is further text about why the run failed."""
    data = json.dumps(page_data([History(log) for log in logs], names, verdict, report), separators=(",", ":"))
    if len(data) < _COMPRESS_FROM:
        # Only `<` can end a script element, or open a comment in it.
        encoding, data = "json", data.replace("<", "\\u003c")
    else:
        encoding, data = "gzip", b64encode(gzip.compress(data.encode(), 6, mtime=0)).decode()
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts = {"style": _asset("page.css"), "script": script, "digest": digest, "encoding": encoding, "data": data}
    return Template(_asset("page.html")).substitute(parts)


def _asset(name: str) -> str:
    return (files("harness.view") / "assets" / name).read_text(encoding="utf-8")
