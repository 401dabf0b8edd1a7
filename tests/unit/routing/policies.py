"""Policies as a user would write them."""

import harness


class OneAtATime(harness.PlacementPolicy):
    """Holds requests back until a rank has none."""

    def __init__(self, pool):
        super().__init__(pool)
        self.held, self.running = [], {}

    def release(self):
        free = [rank for rank in self.scheduler_ids if rank not in self.running.values()]
        pairs = list(zip(self.held, free, strict=False))
        del self.held[: len(pairs)]
        self.running.update(pairs)
        return [harness.Placement(*pair) for pair in pairs]

    def place(self, request, now_ms):
        self.held.append(request.id)
        return self.release()

    def request_terminal(self, request_id, now_ms):
        del self.running[request_id]
        return self.release()

    def topology_settled(self, now_ms):
        return self.release()

    def cancel_pending(self, request_id):
        found = request_id in self.held
        self.held = [other for other in self.held if other != request_id]
        return found

    def pending_count(self):
        return len(self.held)


def changed(base=OneAtATime, **members):
    return type("Mine", (base,), members)


def placing(answer):
    """A policy whose `place` returns `answer(policy, request)`."""
    return changed(harness.PlacementPolicy, place=lambda self, request, now_ms: answer(self, request))
