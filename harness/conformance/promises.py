"""Holding a system to what it declares. The cases themselves test the features."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Final

from harness.conformance.cases import Cell
from harness.conformance.places import Place
from harness.events.log import EventLog, observed
from harness.replayer.run import offline_log
from harness.spec.capabilities import OWN_RULES, Capabilities
from harness.targets.support import features_of
from harness.workload.request import Scenario

_OF_EVERY_SERVED_REQUEST: Final = ("arrived", "placed", "admitted", "first_token", "token")


def unkept_promises(declared: Capabilities | None, log: EventLog, scenario: Scenario) -> Iterator[Place]:
    """Yield what is declared and the log does not bear out."""
    if not declared:
        return
    for key, value in (("clock", declared.clock), ("target_version", declared.system_version)):
        if value not in (None, has := log.header.get(key)):
            yield Place("capability", f"it declares the {key} {value}, and its log has {has}", field=key)
    if log.header.get("clock") == "virtual" and _takes_no_time(log) and not _takes_no_time(offline_log(scenario)):
        yield Place("capability", "its virtual clock stands still, which hides what runs at once", field="clock")
    if declared.rules == OWN_RULES and "slots" not in declared.features and _shows_passes(log, scenario):
        yield from _crowded_pass(log, scenario)
    if _shows_drafts(log, scenario) and not _has_burst(log):
        message = "the first draft token is always to be accepted, and no pass gives a request more than one token"
        yield Place("capability", message, field="aic_nextn")
    if declared.rules == OWN_RULES and (choice := _first_victim(log, scenario)) and choice[0] != choice[1]:
        message = "it preempts {} first, though under `fifo` the oldest running request is {}".format(*choice)
        yield Place("capability", message, field="preemption_mode")
    seen, occurring = observed(log), {event["kind"] for event in log.events}
    served = any(event.get("status") == "completed" and event.get("output_length") for event in log.events)
    due = {*_OF_EVERY_SERVED_REQUEST * served, *["worker_final"] * occurring.isdisjoint({"stalled", "time_limit"})}
    for kind, fields in (declared.events or {}).items():
        if kind not in seen or (kind in due and kind not in occurring):
            yield Place("capability", f"it declares `{kind}` events, and its log has none", field=kind)
        elif missing := sorted(set(fields) - seen[kind] - {"reason"}):
            field_name = f"{kind}.{missing[0]}"
            yield Place("capability", f"it declares `{field_name}`, and its log does not", field=field_name)


def _takes_no_time(log: EventLog) -> bool:
    """Say whether some request needed several passes, and each such one ended as it arrived."""
    arrivals = {e["request"]: e["t_ms"] for e in log.events if e["kind"] == "arrived"}
    ends = [e for e in log.events if e["kind"] == "terminal" and e.get("output_length", 0) > 1]
    return bool(ends) and all(end["t_ms"] == arrivals.get(end["request"]) for end in ends)


def _shows_drafts(log: EventLog, scenario: Scenario) -> bool:
    """Say whether the log must show speculation, whatever the engine's own random numbers."""
    is_certain = all(pool.rank.aic_nextn and pool.rank.accept_rates[0] == 1 for pool in scenario.spec.pools)
    if not (is_certain and log.header.get("clock") == "virtual" and "token" in observed(log)):
        return False
    # The first token may come from the prefill alone.
    return any(e["kind"] == "terminal" and e.get("output_length", 0) > 2 for e in log.events)


def _has_burst(log: EventLog) -> bool:
    instants = [(event.get("request"), event["t_ms"]) for event in log.events if event["kind"] == "token"]
    return len(set(instants)) < len(instants)


def _is_alone(scenario: Scenario) -> bool:
    return sum(pool.workers.initial_workers * pool.role.dp_size for pool in scenario.spec.pools) == 1


def _first_victim(log: EventLog, scenario: Scenario) -> tuple[str, str] | None:
    """Return whom a lone `fifo` worker preempted first, and the oldest running request, if it had a choice."""
    is_fifo = scenario.spec.pools[0].rank.preemption_mode == "fifo"
    if not (is_fifo and _is_alone(scenario) and log.header.get("clock") == "virtual"):
        return None
    if not (first := next((e for e in log.events if e["kind"] == "preempted"), None)):
        return None
    so_far = [e for e in log.events if e["kind"] in ("admitted", "terminal") and e["t_ms"] <= first["t_ms"]]
    ended = {e["request"] for e in so_far if e["kind"] == "terminal"}
    running = list(dict.fromkeys(e["request"] for e in so_far if e["request"] not in ended))
    return (first["request"], running[0]) if len(running) > 1 and first["request"] in running else None


def _shows_passes(log: EventLog, scenario: Scenario) -> bool:
    """Say whether the tokens of one instant are those of one pass: the clock is virtual, and each pass takes time."""
    one_a_pass = not any(pool.rank.aic_nextn for pool in scenario.spec.pools)
    steps = (e for e in log.events if e["kind"] in ("arrived", "first_token") or (one_a_pass and e.get("index")))
    instants = [(e.get("request"), e["t_ms"]) for e in steps]
    return log.header.get("clock") == "virtual" and len(set(instants)) == len(instants)


def _crowded_pass(log: EventLog, scenario: Scenario) -> Iterator[Place]:
    """Hold an engine without slots to `max_num_seqs` in each pass."""
    pools, is_alone = scenario.spec.pools, _is_alone(scenario)
    tokens = (e for e in log.events if e["kind"] in ("first_token", "token") and (is_alone or "worker" in e))
    served = dict.fromkeys((e["t_ms"], e.get("pool"), e.get("worker"), e["request"]) for e in tokens)
    for (t_ms, name, _), count in Counter(key[:3] for key in served).items():
        limits = [pool.rank.max_running for pool in pools if name in (None, pool.name)]
        if limits and count > (limit := sum(limits)):
            yield Place("max-num-seqs", f"{count} requests get a token at {t_ms:g} ms, and max_num_seqs is {limit}")
            return


def claims(declared: Capabilities) -> list[str]:
    """List what only some cells can test."""
    keys = ("topologies", "features", "faults", "events")
    return [f"{key}: {name}" for key in keys for name in getattr(declared, key) or ()]


def tested_claims(cell: Cell, log: EventLog) -> list[str]:
    """List those that a cell has put to the test."""
    spec = cell.scenario.spec
    # Nearly every spec has caching on, whether or not its prompts share anything.
    features = {*cell.needs, *(feature for feature, _ in features_of(cell.scenario) if feature != "prefix caching")}
    if not _shows_drafts(log, cell.scenario):
        features.discard("speculative decoding")
    if not _first_victim(log, cell.scenario):
        features.discard("fifo preemption")
    tested: dict[str, Collection[str]] = {
        "topologies": {spec.topology.kind},
        "features": features if cell.expectations else set(),
        "faults": {fault.kind for fault in spec.faults},
        "events": {event["kind"] for event in log.events},
    }
    return [f"{key}: {name}" for key, names in tested.items() for name in sorted(names)]
