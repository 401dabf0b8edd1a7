"""The table of built-in targets. A new one is a subclass of `ListedTarget` and a row here.

Help texts, `harness setup`, refusals and pytest read the table, and never ask for a target's name. Classes are named as
`module:attribute`, so that reading it loads no adapter.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, Literal

from harness.rule_sets import ENGINE_TYPES
from harness.spec.features import FEATURES, Feature

if TYPE_CHECKING:
    from harness.spec.capabilities import Capabilities

_ALL_FAULTS: Final = (
    "cancel",
    "timeout",
    "fail",
    "disconnect",
    "kill",
    "duplicate",
    "drop",
    "delay",
    "full_destination",
)


@dataclass(frozen=True, slots=True)
class Install:
    """One `pip install`."""

    title: str
    arguments: str
    fallback: str | None = None
    """Further arguments for a second attempt, if pip's own sources lack the package."""


@dataclass(frozen=True, slots=True)
class Recipe:
    """What `harness setup NAME` installs. Adapters use internal interfaces, so the versions are pinned."""

    name: str
    steps: tuple[Install, ...]


@dataclass(frozen=True, slots=True)
class TargetInfo:
    """What is known of a target without loading it."""

    name: str
    summary: str
    adapter: str
    """Makes the `Target` from `TargetOptions`."""
    clock: Literal["virtual", "real"]
    setup: Recipe | None = None
    rules: str | None = None
    """The rule set that describes what `setup` installs. None if it follows the spec's, or if none describes it."""
    package: str | None = None
    """If several versions have a rule set: the package whose version chooses among them."""
    in_extra: bool = False
    """Whether an extra of ours installs that package, so that our own interpreter goes before `setup`'s."""
    can: Mapping[str, Any] = field(default_factory=lambda: _all_but())
    """The rest of its capabilities, as a file would have them. By default it lacks only faults."""

    @property
    def capabilities(self) -> "Capabilities":
        from harness.spec.capabilities import SPEC_RULES, declare

        row = {"system": self.name, "clock": self.clock, "rules": self.rules or SPEC_RULES, "may_refuse": True}
        return declare({**row, **self.can})


def _all_but(*lacking: Feature, faults: tuple[str, ...] = (), **others: Any) -> dict[str, Any]:
    """Declare every engine type, topology and feature but these. Only a server has a server's faults."""
    features = [feature for feature in FEATURES if feature not in lacking]
    if "forge" not in faults:
        features.remove("server faults")
    everywhere = {"engine_types": list(ENGINE_TYPES), "topologies": ["aggregated", "disaggregated"]}
    return {**everywhere, "features": features, "faults": list(faults), **others}


def _dynamo(name: str, version: str, *more: str) -> Recipe:
    runtime = Install("Dynamo's runtime", " ".join([f"ai-dynamo-runtime=={version} transformers==5.27.1", *more]))
    return Recipe(name, (runtime, Install("Dynamo's frontend and mocker", f"--no-deps ai-dynamo=={version}")))


_DYNAMO = _dynamo("dynamo", "1.6.1", "msgspec==0.23.0")
_TORCH = Install("PyTorch for the CPU", "torch==2.13.0+cpu", "--extra-index-url https://download.pytorch.org/whl/cpu")
_NIXL = "nixl==1.5.1 nixl-cu12==1.5.1"
_GRAMMARS = "xgrammar==0.2.9 apache-tvm-ffi==0.1.11"
_SGLANG = Recipe(
    "sglang",
    (
        _TORCH,
        Install(
            "SGLang's requirements",
            "transformers==5.19.0 tokenizers==0.23.2 openai==2.8.0 numpy==2.4.6 msgspec==0.23.0 meteorjson==3.13.0"
            " pyzmq==27.3.0 psutil==7.2.2 pydantic==2.14.4 pybase64==1.5.4 requests==2.34.2 pillow==12.3.0"
            " setproctitle==1.3.8 aiohttp==3.14.5 fastapi==0.169.1 einops==0.8.2 partial-json-parser==0.2.1.1.post7"
            " openai-harmony==0.0.4 blake3 dill gguf jsonschema prometheus-client python-multipart scipy sentencepiece"
            " tiktoken uvicorn uvloop xxhash zstandard",
        ),
        Install("SGLang, without its CUDA libraries", f"--no-deps sglang==1.0.1 {_GRAMMARS} {_NIXL}"),
    ),
)
_VLLM = Recipe(
    "vllm",
    (
        _TORCH,
        Install(
            "vLLM's requirements",
            "transformers==5.27.1 pydantic==2.14.4 llguidance==1.7.6 loguru==0.8.0 fastapi<0.137 meteorjson<4"
            " numba==0.65.0 model-hosting-container-standards<1 aiohttp anthropic blake3 cachetools cbor2 cloudpickle"
            " einops httptools ijson jsonschema lark mistral_common msgspec openai oss-harmony partial-json-parser"
            " pillow prometheus_client prometheus-fastapi-instrumentator protobuf psutil py-cpuinfo pybase64"
            " python-json-logger python-multipart pyzmq regex requests sentencepiece setproctitle tiktoken tqdm uvicorn"
            " uvloop watchfiles",
        ),
        Install(
            "vLLM, without its CUDA libraries", f"--no-deps vllm==0.36.0 compressed-tensors==0.20.1 {_GRAMMARS} {_NIXL}"
        ),
    ),
)
_NOT_IN_DYNAMO: Final = ("aggregated faults", "unequal block sizes", "empty prompts")
_NOT_IN_SCHEDULERS: Final = (
    "unequal block sizes", "empty prompts", "speculative decoding", "fifo preemption", "scaling", "ranks in a handoff",
)  # fmt: skip
_WITHOUT_COORDINATOR = ("cancel", "fail", "kill", "duplicate", "drop", "delay")
NOT_IN_SERVERS: Final = (
    "empty prompts", "empty outputs", "stop tokens", "speculative decoding", "fifo preemption", "data parallelism",
    "KV router", "scaling",
)  # fmt: skip
_ON_SERVERS = ("cancel", "kill", "freeze", "duplicate", "drop", "delay", "bundle", "forge")

_ROWS = (
    TargetInfo(
        "offline",
        "the replayer",
        "harness.targets.offline:OfflineTarget",
        "virtual",
        can=_all_but(faults=_ALL_FAULTS),
    ),
    TargetInfo(
        "live",
        "the replayer's engines as processes",
        "harness.targets.live.target:LiveTarget",
        "real",
        # It starts all its workers before the first request, and its router hears of a change when a process tells it.
        can=_all_but("scaling", "late KV events", "ranks in a handoff", faults=_ALL_FAULTS),
    ),
    TargetInfo(
        "dynamo-offline",
        "Dynamo's replay",
        "harness.targets.dynamo.replay.offline:DynamoOfflineTarget",
        "virtual",
        setup=_DYNAMO,
        rules="dynamo-1.6",
        package="ai-dynamo-runtime",
        in_extra=True,
        can=_all_but(*_NOT_IN_DYNAMO),
    ),
    TargetInfo(
        "dynamo-online",
        "Dynamo's replay in real time",
        "harness.targets.dynamo.replay.online:DynamoOnlineTarget",
        "real",
        setup=_DYNAMO,
        rules="dynamo-1.6",
        package="ai-dynamo-runtime",
        in_extra=True,
        # Its results have no request ids, which a graph needs.
        can=_all_but(
            *_NOT_IN_DYNAMO,
            "time limit",
            "scaling",
            "growing prompts",
            "graph workloads",
            "late KV events",
            "ranks in a handoff",
            topologies=["aggregated"],
        ),
    ),
    TargetInfo(
        "dynamo",
        "Dynamo's frontend and mock workers",
        "harness.targets.dynamo.cluster.target:DynamoTarget",
        "real",
        setup=_DYNAMO,
        rules="dynamo-1.6",
        package="ai-dynamo",
        # Its workers do not say which rank served a request, and their output is random, so no prompt can repeat it.
        can=_all_but(
            *_NOT_IN_DYNAMO,
            "scaling",
            "data parallelism",
            "ranks in a handoff",
            "late KV events",
            "growing prompts",
            "empty outputs",
            faults=("cancel", "disconnect", "kill"),
        ),
    ),
    TargetInfo(
        "vllm-scheduler",
        "vLLM's own scheduler",
        "harness.targets.schedulers.vllm:VllmSchedulerTarget",
        "virtual",
        setup=_VLLM,
        rules="vllm-0.36",
        can=_all_but(*_NOT_IN_SCHEDULERS, "empty outputs", faults=_WITHOUT_COORDINATOR, engine_types=["vllm"]),
    ),
    TargetInfo(
        "sglang-scheduler",
        "SGLang's own scheduler",
        "harness.targets.schedulers.sglang:SglangSchedulerTarget",
        "virtual",
        setup=_SGLANG,
        rules="sglang-1.0",
        can=_all_but(*_NOT_IN_SCHEDULERS, faults=_WITHOUT_COORDINATOR, engine_types=["sglang"]),
    ),
    TargetInfo(
        "vllm-server",
        "vLLM's own server, with a tiny model",
        "harness.targets.servers.own:VllmServerTarget",
        "real",
        setup=_VLLM,
        rules="vllm-0.36",
        can=_all_but(*NOT_IN_SERVERS, faults=_ON_SERVERS, engine_types=["vllm"]),
    ),
    TargetInfo(
        "sglang-server",
        "SGLang's own server, with a tiny model",
        "harness.targets.servers.own:SglangServerTarget",
        "real",
        setup=_SGLANG,
        rules="sglang-1.0",
        can=_all_but(*NOT_IN_SERVERS, "unequal block sizes", faults=_ON_SERVERS, engine_types=["sglang"]),
    ),
)

TARGETS: Final = {info.name: info for info in _ROWS}
EARLIER_VERSIONS: Final = (_dynamo("dynamo-1.5", "1.5.1"),)
"""No target looks for these by itself: `--target-python` names them."""
RECIPES: Final = {info.name: info.setup for info in _ROWS if info.setup} | {r.name: r for r in EARLIER_VERSIONS}
"""By the name that `harness setup` takes. The targets of one system share an environment."""


def setup_name(info: TargetInfo) -> str:
    """Return the shortest name under which `harness setup` builds what a target needs."""
    return info.setup.name if info.setup and info.setup.name in RECIPES else info.name
