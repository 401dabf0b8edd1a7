"""The table of built-in targets. A new one is a subclass of `ListedTarget` and a row here.

Help texts, `harness setup`, refusals and pytest read the table, and never ask for a target's name. Classes are named as
`module:attribute`, so that reading it loads no adapter.
"""

from dataclasses import dataclass
from typing import Final, Literal, get_args

from harness.rule_sets import EngineType

Feature = Literal[
    "disaggregation",
    "aggregated faults",
    "unequal block sizes",
    "data parallelism",
    "speculative decoding",
    "fifo preemption",
    "KV router",
    "scaling",
    "time limit",
    "graph workloads",
    "growing prompts",
    "empty prompts",
    "empty outputs",
]
"""What a scenario may use and a target may lack. `features.py` says how each is recognized."""

_ALL: Final[frozenset[Feature]] = frozenset(get_args(Feature))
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
    """The rule set that describes the system. None if it follows the spec's, or if none describes it."""
    engine_types: tuple[EngineType, ...] = get_args(EngineType)
    features: frozenset[Feature] = frozenset()
    faults: tuple[str, ...] = ()
    """The kinds that it can inject."""


_DYNAMO = Recipe(
    "dynamo",
    (
        Install("Dynamo's runtime", "ai-dynamo-runtime==1.5.1 transformers==5.27.1"),
        Install("Dynamo's frontend and mocker", "--no-deps ai-dynamo==1.5.1"),
    ),
)
_TORCH = Install("PyTorch for the CPU", "torch==2.13.0+cpu", "--extra-index-url https://download.pytorch.org/whl/cpu")
_SGLANG = Recipe(
    "sglang-scheduler",
    (
        _TORCH,
        Install(
            "SGLang's requirements",
            "transformers==5.19.0 tokenizers==0.23.2 openai==2.8.0 numpy==2.4.6 msgspec==0.23.0 meteorjson==3.13.0"
            " pyzmq==27.3.0 psutil==7.2.2 pydantic==2.14.4 pybase64==1.5.4 requests==2.34.2 pillow==12.3.0"
            " setproctitle==1.3.8 aiohttp==3.14.5 fastapi==0.169.1 einops==0.8.2 partial-json-parser==0.2.1.1.post7",
        ),
        Install("SGLang, without its CUDA libraries", "--no-deps sglang==1.0.1"),
    ),
)
_VLLM = Recipe(
    "vllm-scheduler",
    (
        _TORCH,
        Install(
            "vLLM's requirements",
            "transformers==5.27.1 pydantic==2.14.4 llguidance==1.7.6 aiohttp blake3 cachetools cbor2 cloudpickle einops"
            " loguru==0.8.0 msgspec numpy openai openai-harmony pillow prometheus_client psutil py-cpuinfo pybase64"
            " pyzmq regex requests tqdm uvloop",
        ),
        Install(
            "vLLM, without its CUDA libraries",
            "--no-deps vllm==0.36.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 compressed-tensors==0.20.1",
        ),
    ),
)
_IN_DYNAMO = _ALL - {"aggregated faults", "unequal block sizes", "empty prompts"}
_IN_SCHEDULERS = _IN_DYNAMO - {"speculative decoding", "fifo preemption", "scaling", "empty outputs"}
_IN_SCHEDULERS |= {"aggregated faults"}
_WITHOUT_COORDINATOR = ("cancel", "fail", "kill", "duplicate", "drop", "delay")

_ROWS = (
    TargetInfo(
        "offline",
        "the replayer",
        "harness.targets.offline:OfflineTarget",
        "virtual",
        features=_ALL,
        faults=_ALL_FAULTS,
    ),
    TargetInfo(
        "live",
        "the replayer's engines as processes",
        "harness.targets.live.target:LiveTarget",
        "real",
        features=_ALL - {"scaling"},  # It starts all its workers before the first request.
        faults=_ALL_FAULTS,
    ),
    TargetInfo(
        "dynamo-offline",
        "Dynamo's replay",
        "harness.targets.dynamo.replay.offline:DynamoOfflineTarget",
        "virtual",
        setup=_DYNAMO,
        rules="dynamo-1.5",
        features=_IN_DYNAMO,
    ),
    TargetInfo(
        "dynamo-online",
        "Dynamo's replay in real time",
        "harness.targets.dynamo.replay.online:DynamoOnlineTarget",
        "real",
        setup=_DYNAMO,
        rules="dynamo-1.5",
        # Its results have no request ids, which a graph needs.
        features=_IN_DYNAMO - {"disaggregation", "time limit", "scaling", "growing prompts", "graph workloads"},
    ),
    TargetInfo(
        "dynamo",
        "Dynamo's frontend and mock workers",
        "harness.targets.dynamo.cluster.target:DynamoTarget",
        "real",
        setup=_DYNAMO,
        rules="dynamo-1.5",
        # Its workers do not say which rank served a request, and their output is random, so no prompt can repeat it.
        features=_IN_DYNAMO - {"scaling", "data parallelism", "growing prompts", "empty outputs"},
        faults=("cancel", "disconnect", "kill"),
    ),
    TargetInfo(
        "vllm-scheduler",
        "vLLM's own scheduler",
        "harness.targets.schedulers.vllm:VllmSchedulerTarget",
        "virtual",
        setup=_VLLM,
        rules="vllm-0.36",
        engine_types=("vllm",),
        features=_IN_SCHEDULERS,
        faults=_WITHOUT_COORDINATOR,
    ),
    TargetInfo(
        "sglang-scheduler",
        "SGLang's own scheduler",
        "harness.targets.schedulers.sglang:SglangSchedulerTarget",
        "virtual",
        setup=_SGLANG,
        rules="sglang-1.0",
        engine_types=("sglang",),
        features=_IN_SCHEDULERS | {"empty outputs"},
        faults=_WITHOUT_COORDINATOR,
    ),
)

TARGETS: Final = {info.name: info for info in _ROWS}
RECIPES: Final = {info.setup.name: info.setup for info in _ROWS if info.setup}
