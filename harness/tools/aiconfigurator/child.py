"""The process that holds AIConfigurator. It is run by its path, so its interpreter need not have this package."""

import json
import sys
from importlib.metadata import version
from typing import Any


def _send(**answer: Any) -> None:
    print("\n" + json.dumps({"harness": answer}), flush=True)


def main() -> None:
    try:
        from aiconfigurator_core.sdk.engine import EngineHandle
    except ImportError as error:
        _send(missing=str(error))
        return
    _send(version=version("aiconfigurator-core"))
    call = json.loads(sys.stdin.readline())
    try:
        engine = EngineHandle.compile(call["folder"], call["system"], call["backend"], **call["options"])
        prefills = [engine.predict_prefill_latency(1, before + tokens, before) for tokens, before in call["prefills"]]
        decodes = [engine.predict_decode_latency(requests, context) for requests, context in call["decodes"]]
    except Exception as error:  # What it lacks is reported under a dozen types, from Python and from Rust.
        _send(refused=str(error) or type(error).__name__)
    else:
        _send(prefills=prefills, decodes=decodes)


if __name__ == "__main__":
    main()
