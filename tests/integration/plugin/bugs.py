"""Changes to a log that break no invariant, so that only a comparison finds them."""


def of(log, *kinds):
    return [event for event in log.events if event["kind"] in kinds]


def misplaces(log):
    """Counts the workers from the other end."""
    for event in log.events:
        if "worker" in event:
            pool = log.header["pools"][event["pool"]]
            event["worker"] = pool["workers"] * pool.get("dp_size", 1) - 1 - event["worker"]


def ends_late(log):
    """The last instant comes 1 ms late."""
    last_ms = of(log, "terminal")[-1]["t_ms"]
    for event in log.events:
        event["t_ms"] += event["t_ms"] >= last_ms


def together(*changes):
    def change(log):
        for one in changes:
            one(log)

    return change
