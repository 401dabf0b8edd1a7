"""The `command:` and `keep-alive:` targets: any program that reads a spec and writes an event log.

`docs/targets.md` has the protocol.
"""

import json
import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice
from math import ceil, inf
from typing import Any

from harness.checks.history import history_of
from harness.checks.verdict import printable
from harness.errors import InputError, TargetError, UnsupportedError
from harness.events.files import spool_events, spool_log
from harness.events.log import FIELDS, Event, EventLog, Header
from harness.process.group import describe_exit, stderr_tail
from harness.replayer.header import make_header
from harness.spec.capabilities import Capabilities
from harness.spec.replay import Disaggregated
from harness.targets.base import TargetOptions, capabilities_of
from harness.targets.program import KeptProgram, Limits, Output, kept_alive, run_once
from harness.targets.support import as_declared, require_support
from harness.util.target_names import COMMAND, KEEP_ALIVE, scrub, scrubbed, target_label
from harness.workload.request import Scenario
from harness.workload.scenario import spelled_out

_BASE_TIMEOUT_MS = 60_000.0
_MS_PER_OUTPUT_TOKEN, _MS_PER_PROMPT_TOKEN = 100.0, 1.0
_LONGEST_SILENCE_S = 300
_SLOWER_WHILE_WRITING = 10
_REFUSED_STATUS = 2
_SPARE_BYTES = 32 << 20
_BYTES_PER_REQUEST, _BYTES_PER_TOKEN_OR_BLOCK = 20_000, 300
_KEYS_FROM_SPEC = ("request_count", "max_sim_time_ms", "max_in_flight", "placement", "waits", "pools", "transfer")
_HEADER_DEFAULTS = {"placement": "round_robin", "speculative": False, "waits": []}
_MAX_QUOTED_CHARS = 200
_WITH_REASON = [kind for kind, fields in FIELDS.items() if "reason" in fields]


class CommandTarget:
    """Its program starts once for each spec or, with `keep_alive`, once for all."""

    def __init__(self, command_line: str, options: TargetOptions, *, keep_alive: bool = False) -> None:
        self._target, self._keep_alive, self._options = COMMAND + command_line, keep_alive, options
        self._name, self._timeout_s = target_label(self._target).removeprefix(COMMAND), options.timeout_s
        prefix = KEEP_ALIVE if keep_alive else COMMAND
        try:
            self._command = shlex.split(command_line)
        except ValueError as error:
            raise InputError(f"cannot split {prefix}{self._name} into words: {error}") from None
        if not self._command:
            raise InputError(f"{prefix} needs a program, as in '{prefix}./simulator --flag'")

    def run(self, scenario: Scenario) -> EventLog:
        if not (capabilities := capabilities_of(self, self._options)):
            return self._run(scenario, None)
        try:
            require_support(capabilities, scenario)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self._name} cannot run this: {error}") from None
        return self._run(scenario, capabilities)

    def _run(self, scenario: Scenario, capabilities: Capabilities | None) -> EventLog:
        log = self._ask(scenario)
        return as_declared(log, capabilities) if capabilities else log

    def _ask(self, scenario: Scenario) -> EventLog:
        limit_s = self._timeout_s or _time_needed_s(scenario, _SLOWER_WHILE_WRITING)
        silence_s = inf if self._timeout_s else min(_time_needed_s(scenario), _LONGEST_SILENCE_S)
        limits = Limits(limit_s, silence_s, _max_log_bytes(scenario))
        spec = json.dumps(spelled_out(scenario)).encode() + b"\n"
        if not self._keep_alive:
            return self._log_of(scenario, run_once(self._command, spec, limits), limits)
        with self._program() as program:
            return self._log_of(scenario, program.ask(spec, limits), limits)

    def _program(self) -> AbstractContextManager[KeptProgram]:
        return kept_alive(self._command)

    def _log_of(self, scenario: Scenario, output: Output, limits: Limits) -> EventLog:
        if output.size > limits.log_bytes:
            raise self._failure(f"wrote over {limits.log_bytes >> 20} MB, more than any log of this spec", output)
        if output.status is None:
            what = f"did not end within the timeout of {limits.total_s:g} s"
            if output.fell_silent:
                what = f"wrote no event for {limits.silence_s:g} s (--target-timeout can allow it longer)"
            del output.log[output.log.rfind(b"\n") + 1 :]
            return self._stalled(self._parse(scenario, output, f"{what}, and wrote no valid event log"), what, output)
        if output.status == _REFUSED_STATUS and (reason := _refusal(output.log)):
            raise UnsupportedError(f"{self._name} refused the spec: {scrub(reason, self._target)}")
        if output.status not in (0, 1):
            raise self._failure(describe_exit(output.status), output)
        what = describe_exit(output.status)
        log = self._parse(scenario, output, f"{what}, but wrote no valid event log")
        # 1 is how most programs die of an exception, even after a whole log.
        return self._stalled(log, what, output) if output.status and not history_of(log).of("stalled") else log

    def _stalled(self, log: EventLog, what: str, output: Output) -> EventLog:
        stall: Event = {
            "t_ms": max((event["t_ms"] for event in log.events), default=0.0),
            "kind": "stalled",
            "requests": _unfinished(log),
            "reason": f"{self._name} {what}.{stderr_tail(output.errors, self._target)}",
        }
        return EventLog(log.header, spool_events(chain(log.events, [stall]), "its output"))

    def _parse(self, scenario: Scenario, output: Output, otherwise: str) -> EventLog:
        try:
            log = spool_log(output.lines(), "its output")
        except InputError as error:
            # The user has no file in which to look it up.
            number = error.problems[0].field and error.problems[0].line
            line = next(islice(output.lines(), number - 1, None), "") if number else ""
            quoted = f", in {printable(scrub(line, self._target)[:_MAX_QUOTED_CHARS])}" if line else ""
            raise self._failure(f"{otherwise}: {error}{quoted}", output) from None
        # The spec says what was asked, so a program can escape no rule by what it leaves out or claims.
        header = make_header(scenario, self._name, "real", {})
        del header["clock"], header["observes"]
        claimed = {key: log.header[key] for key in _KEYS_FROM_SPEC if key in log.header}
        if contradicted := list(_contradictions(header, claimed)):
            header["specified"]["contradicted"] = contradicted
        for key, value in log.header.items():
            if key not in (*_KEYS_FROM_SPEC, "specified"):
                header[key] = value if key in ("format", "clock", "observes") else scrubbed(value, self._target)
        if all(self._scrubbed(event) == event for event in history_of(log).of(*_WITH_REASON)):
            return EventLog(header, log.events)
        return EventLog(header, spool_events(map(self._scrubbed, log.events), "its output"))

    def _scrubbed(self, event: Event) -> Event:
        return event | {"reason": scrub(event["reason"], self._target)} if "reason" in event else event

    def _failure(self, what: str, output: Output) -> TargetError:
        return TargetError(f"{self._name} {scrub(what, self._target)}{stderr_tail(output.errors, self._target)}")


def _unfinished(log: EventLog) -> list[str]:
    ended = {event["request"] for event in log.events if event["kind"] == "terminal"}
    return [event["request"] for event in log.events if event["kind"] == "arrived" and event["request"] not in ended]


def _contradictions(set_up: Header, claimed: Header, path: str = "") -> Iterator[dict[str, Any]]:
    for key, value in claimed.items():
        due = set_up.get(key, _HEADER_DEFAULTS.get(key))
        if isinstance(value, dict) and isinstance(due, dict):
            yield from _contradictions(due, value, f"{path}{key}.")
        elif value != due:
            spec, log = ("unset" if side is None else json.dumps(side)[:_MAX_QUOTED_CHARS] for side in (due, value))
            yield {"key": f"{path}{key}", "spec": spec, "log": log}


def _max_log_bytes(scenario: Scenario) -> int:
    block = min(pool.rank.block_tokens for pool in scenario.spec.pools)
    items = sum(r.output_length + (r.input_length + r.output_length) // block for r in scenario.requests)
    return _SPARE_BYTES + _BYTES_PER_REQUEST * len(scenario.requests) + _BYTES_PER_TOKEN_OR_BLOCK * items


def _time_needed_s(scenario: Scenario, slowdown: int = 1) -> int:
    """Allow enough time for a slow server to take the requests one by one in real time."""
    spec, requests = scenario.spec, scenario.requests
    last_arrival_ms = 0.0 if spec.max_in_flight else max((request.arrival_ms for request in requests), default=0.0)
    ms = _BASE_TIMEOUT_MS + last_arrival_ms
    for request in requests:
        ms += slowdown * (_MS_PER_OUTPUT_TOKEN * request.output_length + _MS_PER_PROMPT_TOKEN * request.input_length)
        ms += sum(wait.delay_ms for wait in (request.follows, *request.dependencies) if wait)
    if isinstance(spec.topology, Disaggregated):
        ms += len(spec.faults) * spec.topology.handoff_session_timeout_ms
    return ceil(ms / 1000)


def _refusal(output: bytearray) -> str | None:
    """Find the program's refusal. It must say that it is one, since many programs exit with 2 when merely misused."""
    try:
        return str(json.loads(output.rstrip().rpartition(b"\n")[2])["unsupported"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
