"""Connects an engine to the conformance suite. Put yours in place of `ToyEngine`, and correct `CAPABILITIES`.

pytest --conformance --conformance-target=python:adapter.py --conformance-against=none
"""

# Import your engine here: this file is imported once, and `main` is called for each case.
from math import inf

from harness import Run

# A case that needs more is left out, and the summary says which addition would let the most cases run.
# `harness schema capabilities` describes every key.
CAPABILITIES = {
    "system": "toy-engine",
    "system_version": "0.1",
    "clock": "virtual",
    "features": [
        # What the engine does.
        "continuous batching",
        "slots",
        "first come first served",
        "oversized requests",
        "context limit",
        # What `run.steps()` does for any engine.
        "closed loop",
        "sessions",
        "growing prompts",
        "token ids",
        "aggregated faults",
    ],
    "faults": ["cancel"],
    # The settings that it cannot take from a case, such as "block_size": 16. Cases are fitted to them.
    "limits": {"enable_prefix_caching": False, "async_scheduling": False},
    # Each further kind turns on more invariants: `preempted`, `kv_stored`, `kv_removed`.
    "events": {
        "arrived": ["input_length", "requested_output_length", "blocks"],
        "admitted": ["reused_input_tokens"],
        "first_token": [],
        "token": ["index"],
        "terminal": ["status", "output_length"],
        "fault": ["fault"],
        "worker_final": ["used_blocks", "requests"],
    },
}


def main(run: Run) -> None:
    settings = run.engine
    engine = ToyEngine(settings["block_size"], settings["num_gpu_blocks"], settings["max_num_seqs"])
    for arrived, canceled in run.steps():
        for request in arrived:
            room = settings.get("max_model_len", inf) - len(request.prompt)
            if room <= 0 or not engine.add(request.id, request.prompt, max_tokens=min(len(request.output), room)):
                run.end(request.id, "rejected", reason="it can never fit")
        for name in canceled:
            engine.abort(name)

        for name in engine.schedule():
            run.admitted(name, reused_input_tokens=0)
        run.now += 10  # The time of a pass, in ms.
        for name, finished in engine.step():
            run.token(name)
            if finished:
                run.end(name)
    run.event("worker_final", used_blocks=engine.used_blocks, requests=[*engine.running, *engine.waiting])


class ToyEngine:
    """Admits requests in order, with memory for their whole length. A pass gives each one token."""

    def __init__(self, block_size, num_blocks, max_num_seqs):
        self.block_size, self.num_blocks, self.max_num_seqs = block_size, num_blocks, max_num_seqs
        self.waiting, self.running, self.used_blocks = {}, {}, 0

    def add(self, name, prompt, max_tokens):
        blocks = -(-(len(prompt) + max_tokens) // self.block_size)
        if blocks <= self.num_blocks:
            self.waiting[name] = {"blocks": blocks, "tokens_left": max_tokens}
        return name in self.waiting

    def abort(self, name):
        self.waiting.pop(name, None)
        if name in self.running:
            self.used_blocks -= self.running.pop(name)["blocks"]

    def schedule(self):
        admitted = []
        for name, request in list(self.waiting.items()):
            if len(self.running) == self.max_num_seqs or self.used_blocks + request["blocks"] > self.num_blocks:
                break
            self.running[name] = self.waiting.pop(name)
            self.used_blocks += request["blocks"]
            admitted.append(name)
        return admitted

    def step(self):
        for name, request in list(self.running.items()):
            request["tokens_left"] -= 1
            if not request["tokens_left"]:
                self.abort(name)
            yield name, not request["tokens_left"]
