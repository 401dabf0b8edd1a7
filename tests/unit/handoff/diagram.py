"""The coordinator's table as a Mermaid state diagram."""

from harness.handoff.coordinator import STOP_FACTS, TRANSITIONS
from harness.handoff.protocol import Action, Order, Phase


def mermaid() -> str:
    """An arrow reads `input / action`. One that only one order has names that order."""
    inputs: dict[tuple[Phase, Phase, Action | None, str], list[str]] = {}
    for order, table in TRANSITIONS.items():
        for (phase, given), step in table.items():
            shared = all(TRANSITIONS[other].get((phase, given)) == step for other in Order)
            inputs.setdefault((phase, *step, "" if shared else f" [{order}]"), []).append(given or "start")
    path, exits = [], []
    for (phase, target, action, guard), words in sorted(inputs.items(), key=lambda item: list(Phase).index(item[0][0])):
        label = " or ".join(dict.fromkeys(words)) + guard + (f" / {action}" if action else "")
        if target is Phase.SUCCEEDED:
            exits.append(f"    {phase} --> {target}: {label}")
        else:
            path.append(f"        {phase} --> {target}: {label}")
    stops = " or ".join(sorted(STOP_FACTS))
    lines = [
        "stateDiagram-v2",
        '    state "the normal path" as path {',
        f"        [*] --> {Phase.NEW}",
        *path,
        "    }",
        *exits,
        f"    path --> {Phase.CLEANING_UP}: {stops} / cancel each side that was asked",
        f"    {Phase.CLEANING_UP} --> {Phase.CANCELED}: each of them is clear / {Action.COMPLETE}",
    ]
    return "\n".join(lines)
