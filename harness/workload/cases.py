"""A conformance case as the input of a run: its spec, in one of its cells."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from harness.spec.case import Case
from harness.spec.documents import Document, validate
from harness.spec.replay import Disaggregated, ReplaySpec


class CaseSpec(Document):
    """The spec of a case, with the first value of each axis unless it sets another of them itself."""

    def __init__(self, document: Document) -> None:
        case = validate(Case, document)
        rank, axes = case.spec.pools[0].rank, case.axes
        has_handoff = isinstance(case.spec.topology, Disaggregated)
        listed = {"backend": axes.engine_type, "kv_transfer_timing_mode": axes.timing_mode if has_handoff else None}
        settings = {
            key: getattr(rank, key) if getattr(rank, key) in values else values[0]
            for key, values in listed.items()
            if values
        }
        self._axes = {key: values for key, values in listed.items() if values and len(set(values)) > 1}
        super().__init__(
            in_every_pool(document.data["spec"], settings, has_handoff),
            document.file,
            lambda: {path[1:]: line for path, line in document.find_lines().items() if path[:1] == ("spec",)},
        )

    def cell_of(self, spec: ReplaySpec) -> str:
        """In words, once flags have had their say."""
        rank, has_handoff = spec.pools[0].rank, len(spec.pools) > 1
        cell = f"the case's cell {rank.backend}" + (f".{rank.kv_transfer_timing_mode}" if has_handoff else "")
        if not self._axes:
            return cell
        keys = " and ".join(self._axes).replace("backend", "engine_type")
        flags = "--prefill-engine-args and --decode-engine-args" if has_handoff else "--extra-engine-args"
        return f"{cell} (for another, set {keys} in {flags})"


def in_every_pool(spec: Mapping[str, Any], settings: Mapping[str, str], has_handoff: bool) -> dict[str, Any]:
    """A copy of a written spec, with these keys of `rank` set."""
    changed = deepcopy(dict(spec))
    engine = changed["engine"] = changed.get("engine") or {}
    # `prefill: {}` is an engine of its own, with every default.
    roles = [engine if engine.get(pool) is None else engine[pool] for pool in ("prefill", "decode")]
    for role in roles if has_handoff else [engine]:
        role["rank"] = {**role.get("rank", {}), **settings}
    return changed
