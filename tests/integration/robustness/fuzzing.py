"""Each reader, given damaged copies of our own samples the way a user gives it files."""

import io
import json
import random
import signal
import struct
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy
from click.testing import CliRunner

from harness.cli import cli
from harness.handoff.frames import Decoder, FrameError
from harness.spec.loading.documents import read_document
from tests.builders import aggregated
from tests.integration.live.test_frames import OPENING, WIRE, framed
from tests.integration.robustness.mutations import mutated
from tests.unit.routing.test_settings import MODELS, QUEUES

ROOT = Path(__file__).parents[3]
MOST_CPU_SECONDS = 10
MOST_SECONDS = 300

PROFILE = {
    "prefill_isl": [1, 100],
    "prefill_ttft_ms": [1.0, 20.0],
    "decode_active_kv_tokens": [1, 100],
    "decode_context_length": [1, 100],
    "decode_itl": [[1.0, 2.0], [3.0, 4.0]],
}
_LINEAR = {"type": "linear", "pass_ms": 1, "prefill_token_ms": 1, "decode_request_ms": 1, "context_token_ms": 0}
_OUTPUTS = ("--report-json", "-", "--report-jsonl", "/dev/null", "--events", "/dev/null")


class HangError(BaseException):
    """Not an Exception, so that no reader can take it for bad input."""


@contextmanager
def cpu_limit():
    def give_up(*_):
        raise HangError

    # A reader that waits, as on a pipe, uses no CPU.
    timers = {
        signal.SIGPROF: (signal.ITIMER_PROF, MOST_CPU_SECONDS),
        signal.SIGALRM: (signal.ITIMER_REAL, MOST_SECONDS),
    }
    with ExitStack() as stack:
        for number, (timer, seconds) in timers.items():
            stack.callback(signal.signal, number, signal.signal(number, give_up))
            stack.callback(signal.setitimer, timer, 0)
            signal.setitimer(timer, seconds)
        yield


def _command(*arguments, stdin=None):
    """Whether the input was taken."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    # Only a log can be found wanting. The replayer ends every run that it takes.
    assert result.exit_code in ((0, 1, 2) if arguments[0] in ("check", "diff") else (0, 2)), result.stderr
    assert result.exit_code != 2 or result.stderr.strip(), "refused without a word"
    assert "out of memory" not in result.stderr
    return result.exit_code != 2


@cache
def _files(*patterns):
    return [path for pattern in patterns for path in sorted(ROOT.glob(pattern)) if path.is_file()]


def _sample(dice, *patterns):
    return dice.choice(_files(*patterns))


@cache
def _data(path):
    return read_document(path).data


def _damaged(path, data, dice):
    path.write_bytes(mutated(data, dice))
    return path


def _yaml_or_json(path, dice):
    return path.read_bytes() if dice.random() < 0.4 else json.dumps(_data(path)).encode()


def _replay_with(spec, *flags):
    return _command("replay", "-", *flags, *_OUTPUTS, stdin=json.dumps(spec))


def spec(folder, dice):
    data = json.dumps(_data(_sample(dice, "fixtures/**/*.case.yaml"))["spec"]).encode()
    return _command("replay", _damaged(folder / "spec.json", data, dice), *_OUTPUTS)


def case(folder, dice):
    data = _yaml_or_json(_sample(dice, "fixtures/**/*.case.yaml"), dice)
    return _command("validate", _damaged(folder / "a.case.yaml", data, dice))


def known(folder, dice):
    data = _yaml_or_json(_sample(dice, "fixtures/known/*.yaml"), dice)
    return _command("validate", _damaged(folder / "known.yaml", data, dice))


def trace(folder, dice):
    sample = _sample(
        dice, "tests/unit/workload/samples/*", "tests/unit/calibrate/samples/*", "fixtures/workloads/*.jsonl"
    )
    path = _damaged(folder / f"trace{sample.suffix}", sample.read_bytes(), dice)
    flags = dice.choice(((), ("--replay-concurrency", 2), ("--trace-duration-seconds", 5)))
    return _command("replay", path, *flags, *_OUTPUTS)


def log(folder, dice):
    sample = _sample(dice, "golden/**/*.jsonl")
    path = _damaged(folder / "log.jsonl", sample.read_bytes(), dice)
    commands = [("check",), ("diff", "--level", dice.choice(("exact", "causal", "timing")), sample)]
    return _command(*dice.choice([*commands, ("view", "-o", folder / dice.choice(("a.html", "a.json")))]), path)


def recording(folder, dice):
    sample = _sample(dice, "tests/unit/calibrate/samples/*")
    return _command("calibrate", _damaged(folder / sample.name, sample.read_bytes(), dice))


def policy(folder, dice):
    path = _damaged(folder / "queues.yaml", (QUEUES + MODELS).encode(), dice)
    flags = "--router-mode", "kv_router", "--router-policy-config", path
    return _replay_with(aggregated([(0, 8, 2)] * 3, workers=2), *flags)


def profile(folder, dice):
    if dice.random() < 0.3:
        model = {"type": "linear_file", "path": str(_damaged(folder / "t.json", json.dumps(_LINEAR).encode(), dice))}
        return _replay_with(aggregated([(0, 8, 2)], timing_model=model))
    arrays, archive, path = PROFILE, io.BytesIO(), folder / "profile.npz"
    with suppress(ValueError, TypeError, RecursionError):
        changed = json.loads(mutated(json.dumps(PROFILE).encode(), dice))
        arrays = {name: numpy.array(changed[name]) for name in PROFILE if name in changed}
    dice.choice((numpy.savez, numpy.savez_compressed))(archive, **arrays)
    path.write_bytes(mutated(archive.getvalue(), dice) if arrays is PROFILE else archive.getvalue())
    return _replay_with(aggregated([(0, 8, 2)], timing_model={"type": "profile_file", "path": str(path)}))


def frames(folder, dice):
    payload = mutated(framed(dice.choice(list(WIRE)))[4:], dice)
    data = OPENING + struct.pack("<I", len(payload)) + payload
    data = mutated(data, dice) if dice.random() < 0.2 else data
    (folder / "frames").write_bytes(data)
    decoder, size = Decoder(), dice.choice((7, 100, 10**6))
    try:
        return len([frame for at in range(0, len(data), size) for frame in decoder.feed(data[at : at + size])]) == 2
    except FrameError:
        return False


READERS = {read.__name__: read for read in (spec, case, known, trace, log, recording, policy, profile, frames)}


def is_taken(reader, seed, folder):
    """Raises on a traceback or a hang. The damaged file stays in `folder`."""
    try:
        with cpu_limit():
            return READERS[reader](folder, random.Random(seed))
    except (Exception, HangError) as error:
        raise AssertionError(f"{reader}, seed {seed}: {error!r:.200}") from error
