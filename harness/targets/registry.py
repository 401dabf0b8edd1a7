"""Finding a target by the name that the user gave."""

from difflib import get_close_matches
from importlib import import_module

from harness.errors import InputError
from harness.targets.base import Target, TargetOptions

# Imported on demand: a plain replay should not pay for asyncio or an adapter.
_BUILT_IN = {
    "offline": ("harness.targets.offline", "OfflineTarget"),
    "live": ("harness.targets.live", "LiveTarget"),
    "dynamo-offline": ("harness.targets.dynamo_offline", "DynamoOfflineTarget"),
}


def find_target(name: str, options: TargetOptions | None = None) -> Target:
    if name not in _BUILT_IN:
        guess = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, _BUILT_IN, n=1))
        raise InputError(f"unknown target {name!r}; the targets are {', '.join(_BUILT_IN)}.{guess}")
    module, factory = _BUILT_IN[name]
    target: Target = getattr(import_module(module), factory)(options or TargetOptions())
    return target
