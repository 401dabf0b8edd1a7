"""The driver of a disaggregated run: a proxy for two pools, and the wire between them.

All that one side says to the other goes by way of the clock, so nobody hears it before the next round.
"""

from functools import cached_property, partial
from typing import Any

from harness.engine.sequence import Status
from harness.handoff.faults import Ending
from harness.handoff.links import Links
from harness.handoff.transfer import TransferCost
from harness.spec.faults import Kill, StopFault
from harness.targets.schedulers.driver import Driver
from harness.targets.schedulers.proxy import Job, Visit
from harness.targets.schedulers.runner_protocol import Output, Step
from harness.targets.schedulers.workers import Rank


class HandoffDriver(Driver):
    @cached_property
    def _source_first(self) -> bool:
        return self.spec.pools[0].rank.rule_set.handoff == "source_first"

    @cached_property
    def _links(self) -> Links:
        return Links(self.clock.at, self.clock.cancel)

    # The proxy

    def dispatch(self, job: Job) -> None:
        if not self._source_first:
            self.place(job.visits["decode"])
        self.place(job.visits["prefill"])

    def place(self, visit: Visit) -> None:
        if not visit.is_over:
            super().place(visit)

    def act_on(self, visit: Visit, output: Output, is_first: bool) -> None:
        job, (request, _, end, detail) = visit.job, output
        if end == "held":
            job.reached.add("source_held")
            self.routers["prefill"].prefill_completed(request)
            if self._source_first and (body := job.visits["decode"].body):
                body["handoff"] = detail
                delay_ms = self.plan.at_message(request, "reserve").delay_ms
                self.clock.after(delay_ms or 0.0, partial(self.place, job.visits["decode"]))
        elif end == "completed":
            if visit.pool == "decode":
                self.end(job, end, None)
        elif end is not None and job.status is None:
            self.stop(job, Ending(end, detail or ""))

    def end(self, job: Job, status: Status, reason: str | None) -> None:
        super().end(job, status, reason)
        self.routers["decode"].left(job.request.id)

    def stop(self, job: Job, ending: Ending, only: str | None = None) -> None:
        for router in self.routers.values():
            router.withdraw(job.request.id)
        self.end(job, *ending)
        for visit in job.visits.values():
            if visit.place is None:
                self._close(visit)
            elif only in (None, visit.pool):
                self.post(visit, "abort")

    # What the two sides do

    def chosen(self, rank: Rank, step: Step) -> None:
        self._take_notices(rank, step)
        super().chosen(rank, step)
        for request, _ in step.get("admitted", ()) if rank.pool == "decode" else ():
            self._close(self.jobs[request].visits["decode"])  # If it is still open, it computes the prompt itself.

    def delivered(self, rank: Rank, step: Step) -> None:
        super().delivered(rank, step)
        self._take_notices(rank, step)

    def _take_notices(self, rank: Rank, step: Step) -> None:
        for kind, request, detail in step.get("notices", ()):
            job = self.jobs[request]
            visit = job.visits[rank.pool]
            if kind == "send":
                self._send(job.visits["decode" if rank.pool == "prefill" else "prefill"], *detail)
            elif kind == "reserved":
                job.missing_tokens = detail
                self.clock.log("destination_reserved", request, **rank.place, missing_tokens=detail)
            elif kind == "start_transfer":
                job.receipt = detail
                self._start_transfer(job)
            elif kind == "activated":
                job.reached.add("destination_activated")
                self.clock.log("destination_activated", request, **rank.place)
                self._close(visit)
            elif not visit.is_over:
                self._freed(visit, rank)

    def _freed(self, visit: Visit, rank: Rank) -> None:
        job = visit.job
        if visit.pool == "decode":
            kind = "destination_canceled"
            self._stop_transfer(job)
            if "transfer_started" in job.reached and not self._source_first:
                self._break_wire(job)  # The source is sending, and may not have been told.
        else:
            kind = "source_released" if "transfer_completed" in job.reached else "source_canceled"
        self.clock.log(kind, job.request.id, **rank.place)
        self._close(visit)

    def _close(self, visit: Visit) -> None:
        job, was_over, visit.is_over = visit.job, visit.is_over, True
        if not was_over and all(side.is_over for side in job.visits.values()):
            outcome = "success" if "destination_activated" in job.reached else "canceled"
            self.clock.log("handoff_completed", job.request.id, outcome=outcome)
            self.routers["prefill"].left(job.request.id)

    # The wire

    def _send(self, to: Visit, message: str, payload: Any = None) -> None:
        copies, delay_ms = self.plan.at_message(to.job.request.id, message)
        for _ in range(copies):
            self.clock.after(delay_ms or 0.0, partial(self.post, to, message, payload))

    def _start_transfer(self, job: Job) -> None:
        request, cost = job.request, TransferCost.of(self.spec)
        tokens = cost.tokens(request.input_length, job.missing_tokens)
        duration_ms = cost.duration_ms(tokens)
        self.clock.log("transfer_started", request.id, tokens=tokens, duration_ms=duration_ms)
        job.reached.add("transfer_started")
        if job.visits["decode"].is_over and not self._source_first:
            self._break_wire(job)
        if "broken" not in job.reached and not job.visits["decode"].is_over:
            delay_ms = self.plan.at_message(request.id, "kv").delay_ms or 0.0
            end = partial(self._end_transfer, job)
            source, destination = (self.rank_of(job.visits[pool]) for pool in ("prefill", "decode"))
            if source and destination and cost.loads_links(tokens):
                on_end = partial(self.clock.after, delay_ms, end, job) if delay_ms else end
                self._links.start(job, source.number, destination.number, duration_ms, self.clock.now, on_end)
            else:
                self.clock.after(duration_ms + delay_ms, end, job)

    def _stop_transfer(self, job: Job) -> None:
        self._links.stop(job, self.clock.now)
        self.clock.cancel(job)

    def _end_transfer(self, job: Job) -> None:
        source = self.rank_of(job.visits["prefill"])
        job.reached.add("transfer_completed")
        self.clock.log("transfer_completed", job.request.id)
        self.post(job.visits["decode"], "kv", source and source.scheduler.read_kv(job.request.id))
        self._send(job.visits["prefill"], "transfer_completed", job.receipt)

    def _break_wire(self, job: Job) -> None:
        if not job.reached & {"transfer_completed", "broken"}:
            job.reached.add("broken")
            self._stop_transfer(job)
            for visit in job.visits.values():
                self.post(visit, "failed")

    # Faults

    def inject(self, fault: StopFault | Kill) -> None:
        job = self.jobs[fault.request]
        if fault.kind != "fail":
            super().inject(fault)
        elif "transfer_completed" not in job.reached:
            self.plan.fire(fault)
            self._break_wire(job)

    def lose(self, visits: list[Visit], ending: Ending) -> None:
        lost = set(visits)
        for visit in [visit for job in self.jobs.values() for visit in job.visits.values() if visit in lost]:
            job = visit.job
            # Once the source has answered, only the wire can tell that it is gone.
            if job.status is None and (visit.pool == "decode" or "source_held" not in job.reached):
                self.stop(job, ending)
            self._break_wire(job)
            self._close(visit)
