"""Per-request rows."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Final

from msgspec import Raw, to_builtins
from msgspec.json import Encoder, encode

from harness.engine.sequence import Status
from harness.events.replies import latencies
from harness.report.result import Record, Result, Routing
from harness.report.row_types import Admission, Route, RowFields

Row = dict[str, Any]

_ROWS_A_CHUNK: Final = 64


def rows(result: Result) -> Iterator[Row]:
    """Yield one row for each request that ended, in order of arrival."""
    return map(to_builtins, _rows(result, lambda route: route))


def json_lines(result: Result) -> Iterator[bytes]:
    """Yield the same rows as JSON Lines in UTF-8, several at a time."""
    encoder = Encoder()
    remaining = _rows(result, lambda route: Raw(encode(route)))
    while lines := encoder.encode_lines(islice(remaining, _ROWS_A_CHUNK)):
        yield lines


def _rows(result: Result, prepare: Callable[[Route], Any]) -> Iterator[RowFields]:
    """`prepare` gives the form of a route that many rows have."""
    maker = _RowMaker(result, prepare)
    for record in result.records:
        if record.status is not None:
            yield maker.row(record, record.status)


class _RowMaker:
    def __init__(self, result: Result, prepare: Callable[[Route], Any]) -> None:
        pools = result.scenario.spec.pools
        self._result, self._prepare = result, prepare
        self._sizes = {str(pool.name): (pool.role.dp_size, pool.rank.block_tokens) for pool in pools}
        self._shows_most = pools[0].rank.rule_set.rows_show_most_reuse
        self._common_routes: dict[str, dict[int, Any]] = {pool: {} for pool in self._sizes}

    def row(self, record: Record, status: Status) -> RowFields:
        result, request, arrival, tokens = self._result, record.request, record.arrival_ms, record.output_length
        first, second, last = record.first_token_ms, record.second_token_ms, record.last_token_ms
        ttft, tpot, e2e = latencies(arrival, first, last, tokens)
        handoff, admissions = record.handoff, record.admissions
        history, readmissions = _admission_history(record)
        # By position, in the order of the fields: keywords take several times as long.
        row = RowFields(
            request.id,
            request.session_id,
            request.turn_index,
            request.uuid,
            arrival,
            arrival if request.play_id else None,
            admissions[0][1] if admissions else None,
            record.terminal_ms,
            first,
            last,
            ttft,
            None if first is None or second is None else second - first,
            e2e,
            tpot,
            request.input_length,
            request.output_length,
            None if result.uncounted and request.index in result.uncounted else tokens,
            self._reuse(record, "prefill" if handoff else "agg") or 0,
            handoff.prefill_worker if handoff else None,
            handoff.decode_worker if handoff else record.placements[0].scheduler_id if record.placements else None,
            _first_admit_ms(record, "prefill"),
            handoff.source_held_ms if handoff else None,
            handoff.destination_reserved_ms if handoff else None,
            handoff.destination_activated_ms if handoff else None,
            _first_admit_ms(record, "decode"),
            handoff.source_released_ms if handoff else None,
            self._reuse(record, "decode"),
            self._overlap_tokens(record, "prefill") if handoff else None,
            self._overlap_tokens(record, "decode") if handoff else None,
            [self._route(routing) for routing in record.placements],
            history,
            len(admissions),
            readmissions,
            [],
            status,
            record.reason,
            handoff.transfer_started_ms if handoff else None,
            handoff.transfer_tokens if handoff else None,
            handoff.transfer_duration_ms if handoff else None,
        )
        if request.play_id:
            row.play_id = request.play_id
        if request.metadata is not None:
            row.metadata = request.metadata
        if not result.has_reuse:
            row.reused_input_tokens = row.decode_reused_input_tokens = None
        if not result.has_admissions:
            row.first_admit_ms = row.prefill_admit_ms = row.decode_admit_ms = None
            row.admission_history, row.admission_count, row.readmission_count = [], None, None
        return row

    def _reuse(self, record: Record, pool: str) -> int | None:
        """That of the first admission in the pool, or the largest."""
        most: int | None = None
        for admitted_to, _, reused in record.admissions:
            if admitted_to == pool and (most is None or (self._shows_most and reused > most)):
                most = reused
        return most

    def _overlap_tokens(self, record: Record, pool: str) -> int | None:
        tokens = None
        for routing in record.placements:
            if routing.pool == pool:
                tokens = (routing.overlap_blocks or 0) * self._sizes[pool][1]
        return tokens

    def _route(self, routing: Routing) -> Any:
        if not (routing.queued_ms is None and routing.overlap_blocks is None and routing.best_overlap_blocks is None):
            return _route(routing, self._sizes[routing.pool])
        common = self._common_routes[routing.pool]
        if (route := common.get(routing.scheduler_id)) is None:
            route = common[routing.scheduler_id] = self._prepare(_route(routing, self._sizes[routing.pool]))
        return route


def _first_admit_ms(record: Record, pool: str) -> float | None:
    for admitted_to, at_ms, _ in record.admissions:
        if admitted_to == pool:
            return at_ms
    return None


def _admission_history(record: Record) -> tuple[list[Admission], int]:
    """Also count those that are not the first in their pool."""
    history: list[Admission] = []
    readmissions = 0
    for number, (pool, at_ms, reused) in enumerate(record.admissions):
        earlier = number - 1
        while earlier >= 0 and record.admissions[earlier][0] != pool:
            earlier -= 1
        ordinal = history[earlier].pool_admission_ordinal + 1 if earlier >= 0 else 0
        readmissions += ordinal > 0
        history.append(Admission(number, ordinal, pool, at_ms, reused, ordinal > 0))
    return history, readmissions


def _route(routing: Routing, sizes: tuple[int, int]) -> Route:
    dp_size, block_size = sizes
    entered, released = routing.queued_ms, routing.released_ms
    selected, best = routing.overlap_blocks, routing.best_overlap_blocks
    return Route(
        routing.pool,
        "immediate" if entered is None else "queued",
        entered,
        released,
        0.0 if entered is None or released is None else released - entered,
        routing.scheduler_id // dp_size,
        routing.scheduler_id,
        routing.scheduler_id % dp_size,
        (selected or 0) * block_size,
        selected,
        best,
        None if selected is None or best is None else best - selected,
    )
