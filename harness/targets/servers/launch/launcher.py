"""Starts an engine's servers on request, and answers as `process/rpc.py` describes.

Importing an engine takes most of a server's start. So it is imported once, and each server is a fork.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module, metadata, util
from typing import Any, NoReturn

VOCABULARY = 1024
FIRST_PROMPT_TOKEN = 300
LONGEST_CONTEXT = 1 << 17
_NIXL_WAIT_US = 5000

Serve = Callable[[str, list[str]], None]
"""Runs a server, given the model's folder and its arguments."""


def keep_pace() -> None:
    """Spend the time that the harness wants a pass to take. It may write another between two runs."""
    with open(os.environ["_HARNESS_PACE_FILE"], encoding="ascii") as file:
        time.sleep(float(file.read()))


def write_model(folder: str) -> None:
    """Save a random Llama. Its weights are large, so that every token of the context bears on the output."""
    torch, transformers, tokenizers = map(import_module, ("torch", "transformers", "tokenizers"))
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=LONGEST_CONTEXT,
        initializer_range=0.2,
    )
    model = transformers.LlamaForCausalLM(config)
    # It then never says a token that prompts are made of, so no prompt matches an output by chance.
    model.lm_head.weight.data[FIRST_PROMPT_TOKEN:] = 0
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)


def _let_nixl_sleep() -> None:
    """NIXL's threads poll their sockets without a pause, which keeps a core busy for each idle server."""
    bindings = import_module(import_module("nixl._api").nixl_agent.__module__).nixlBind
    make_agent = bindings.nixlAgent

    def patient_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _NIXL_WAIT_US
        return make_agent(name, config)

    bindings.nixlAgent = patient_agent


def _become_server(serve: Serve, model: str, call: dict[str, Any]) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(call["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT), 1)
        os.dup2(1, 2)
        os.environ.update(call["environment"])
        serve(model, call["arguments"])
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)


class _Servers:
    def __init__(self) -> None:
        self._psutil = import_module("psutil")
        self._families: dict[int, set[Any]] = {}
        """By a server's process id, every process that it has had. One that crashes may leave its children behind."""

    def add(self, pid: int) -> None:
        self._families[pid] = {self._psutil.Process(pid)}

    def is_running(self, pid: int) -> bool:
        return any(process.pid == pid for process in self._family(pid))

    def signal(self, pid: int, number: int) -> None:
        for process in self._family(pid):
            with suppress(self._psutil.NoSuchProcess):
                process.send_signal(number)
        if number == signal.SIGKILL:
            os.waitpid(pid, 0)
            del self._families[pid]

    def _family(self, pid: int) -> list[Any]:
        living = []
        for process in list(self._families[pid]):
            with suppress(self._psutil.NoSuchProcess):
                if process.is_running() and process.status() != self._psutil.STATUS_ZOMBIE:
                    living += [process, *process.children(recursive=True)]
        self._families[pid].update(living)
        return list(set(living))


def main(package: str, load: Callable[[], Serve]) -> None:
    """`load` imports the engine."""
    # Engines log to standard output, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    def send(message: dict[str, Any]) -> None:
        print("\n" + json.dumps({"harness": message}), file=answers, flush=True)

    if missing := next((name for name in (package, "uvicorn", "nixl") if util.find_spec(name) is None), None):
        send({"missing": f"No module named {missing!r}"})
        return
    model = os.path.join(tempfile.gettempdir(), "model")
    gc.disable()
    write_model(model)
    serve, servers = load(), _Servers()
    _let_nixl_sleep()
    gc.freeze()
    gc.enable()
    send({"version": next((found.version for found in metadata.distributions(name=package)), "(a checkout)")})
    for line in sys.stdin:
        call = json.loads(line)
        if "signal" in call:
            servers.signal(call["pid"], call["signal"])
            send({})
        elif "pid" in call:
            send({"running": servers.is_running(call["pid"])})
        elif pid := os.fork():
            servers.add(pid)
            send({"pid": pid})
        else:
            answers.close()
            _become_server(serve, model, call)
