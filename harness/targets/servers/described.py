"""Taking a spec's engine settings from the servers that it is run on."""

from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from typing import Any

from harness.errors import InputError, Problem
from harness.rule_sets import find_rules
from harness.spec.engine import RankConfig, Role
from harness.spec.flags import Overlay
from harness.spec.loading.documents import Document
from harness.spec.replay import PoolName, PoolSpec, ReplaySpec, role_path
from harness.targets.servers.engine import Server
from harness.targets.support import settings_of
from harness.targets.versions import rules_for
from harness.workload.request import Scenario
from harness.workload.scenario import load_scenario, self_contained

_SETTINGS = {
    "cache": ("block_size", "num_gpu_blocks"),
    "batches": ("max_num_seqs", "max_num_batched_tokens", "async_scheduling"),
}


def rules_of(server: Server) -> str:
    return rules_for(server.engine_type, server.version) if server.version else find_rules(server.engine_type).name


def is_about(spec: ReplaySpec, servers: Mapping[PoolName, Server]) -> bool:
    """Say whether the spec is about just these servers. Otherwise the URL is a gateway, before servers unknown."""
    alone = all(pool.workers.initial_workers == pool.role.dp_size == 1 for pool in spec.pools)
    return len(servers) > 1 or (alone and len(spec.pools) == 1 and spec.adapters.scaling.provider == "none")


def fill(overlay: Overlay, servers: Mapping[PoolName, Server], needs: Collection[str]) -> None:
    """Set what the spec leaves open. Raises InputError if it says otherwise, or if both are silent on what is needed.

    A comparison `needs` the settings of the `cache`, and one of times those of the `batches` too.
    """
    if not is_about(overlay.spec(), servers):
        return
    if len(servers) > 1:
        overlay.disaggregate()
    spec, problems = overlay.spec(), []
    for pool in spec.pools:
        server, at = servers[pool.name], (*role_path(spec, pool), "rank")
        source = Document({}, server.client.endpoint.base)
        if differing := list(contradictions(pool, server)):
            problems += [overlay.problem((*at, *key.split(".")), message) for key, message in differing]
            continue
        rules = find_rules(server.engine_type, pool.rank.rules or rules_of(server))
        for key, value in {"backend": server.engine_type, "rules": rules.name, **server.settings}.items():
            if rules.reads(key) and _stated(pool.rank, key) is None:
                overlay.set((*at, *key.split(".")), value, source, (key,))
        for topic in needs:
            hidden = [key for key in _SETTINGS[topic] if rules.reads(key) and key not in server.settings]
            if asked := [key for key in hidden if _stated(pool.rank, key) is None]:
                flag = "--extra-engine-args" if pool.name == "agg" else f"--{pool.name}-engine-args"
                what = f"it does not show {', '.join(asked)}, on which this comparison depends"
                problems.append(Problem(f"{what}. Give each in {flag}, or {server.flags[topic]}", source.file))
    if problems:
        raise InputError(*problems)


def as_served(scenario: Scenario, servers: Mapping[PoolName, Server]) -> Scenario:
    spec, roles = self_contained(scenario), {}
    for pool in scenario.spec.pools:
        roles[pool.name] = role = pool.role.model_dump(mode="json", exclude_none=True, include=set(Role.model_fields))
        for key, value in servers[pool.name].settings.items():
            section, _, name = key.rpartition(".")
            (role["rank"][section] if section else role["rank"])[name] = value
    return load_scenario(spec | {"engine": roles.get("agg", roles)})


def contradictions(pool: PoolSpec, server: Server, *, is_loaded: bool = False) -> Iterator[tuple[str, str]]:
    """Yield each key that the spec states otherwise, with a message. Once it is loaded, its defaults count too."""
    rank = pool.rank
    for key, value in {"backend": server.engine_type, **server.settings}.items():
        stated = _stated(rank, key)
        if key == "backend" and (rank.rules or is_loaded):
            stated = rank.backend
        elif is_loaded:
            stated = settings_of(rank).get(key, stated)
        if stated not in (None, value):
            note = " (vLLM keeps one more for itself)" * ((key, server.engine_type) == ("num_gpu_blocks", "vllm"))
            has = f"{server.title} at {server.client.endpoint.base} has {_json(value)}{note}"
            yield key, f"is {_json(stated)}, but {has}. Leave it out to take the server's"


def _stated(rank: RankConfig, key: str) -> Any:
    *sections, name = key.split(".")
    section = reduce(getattr, sections, rank)
    return getattr(section, name) if name in section.model_fields_set else None


def _json(value: object) -> str:
    return str(value).lower()
