"""A request as a real engine is given it."""

import numpy as np

from harness.targets.schedulers.runner_protocol import FIRST_TOKEN, NewRequest
from harness.workload.request import Request, Scenario
from harness.workload.token_ids import TokenIds


class Tokenizer:
    """Renumbers the workload's tokens, which are too large for any engine's vocabulary."""

    def __init__(self, scenario: Scenario) -> None:
        self._released: dict[int, Request] = {}
        self._ids = TokenIds(scenario, self._released)
        self._numbers: dict[int, int] = {}
        self._ignore_eos = scenario.spec.ignore_eos

    def encode(self, request: Request) -> NewRequest:
        self._released[request.index] = request
        distinct, places = np.unique(self._ids.sequence(request.index), return_inverse=True)
        tokens = np.array([self._number(token) for token in distinct.tolist()], np.int64)[places].tolist()
        prompt, output = tokens[: request.input_length], tokens[request.input_length :]
        max_tokens = request.max_tokens or request.output_length
        stops = max_tokens > len(output) > 0
        if stops and output[-1] in output[:-1]:
            output[-1] = self._number(-1)
        return {
            "prompt": prompt,
            "output": output,
            "max_tokens": max_tokens,
            "stop_token": output[-1] if stops else None,
            "ignore_eos": self._ignore_eos if request.ignore_eos is None else request.ignore_eos,
            "priority": request.priority,
            "number": request.index,
            "handoff": None,
        }

    def _number(self, token: int) -> int:
        return self._numbers.setdefault(token, FIRST_TOKEN + len(self._numbers))
