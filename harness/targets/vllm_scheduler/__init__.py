"""vLLM's own scheduler and NIXL connector, without a model, on our virtual clock."""

from harness.targets.vllm_scheduler.target import VllmSchedulerTarget

__all__ = ["VllmSchedulerTarget"]
