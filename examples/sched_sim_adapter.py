"""The simulator `sched-sim`, with its cache-aware scheduler and its own pass times.

pytest --conformance --conformance-target=python:examples/sched_sim_adapter.py --conformance-against=none
"""

from importlib.metadata import version

from sched_sim.core.event_engine import Simulator
from sched_sim.core.request import Request
from sched_sim.hardware.latency_model import RooflineLatencyModel
from sched_sim.hardware.presets import get_hardware_profile
from sched_sim.memory.block_manager import BlockManager
from sched_sim.memory.preemption import PreemptionHandler
from sched_sim.schedulers.cache_aware import CacheAwareScheduler
from sched_sim.schedulers.fcfs import FCFSScheduler

from harness import Run

CAPABILITIES = {
    "system": "sched-sim",
    "system_version": version("sched-sim"),
    "clock": "virtual",
    "features": [
        *("prefix caching", "continuous batching", "slots", "LRU eviction"),
        *("closed loop", "sessions", "token ids"),
    ],
    "limits": {"block_size": 16, "async_scheduling": False},
    "events": {
        "admitted": ["reused_input_tokens"],
        "preempted": [],
        "terminal": ["status", "output_length"],
        "worker_final": ["used_blocks", "requests"],
    },
}


def main(run: Run) -> None:
    simulator = build(run.engine)
    scheduler, memory = simulator.scheduler, simulator.block_manager
    schedule, decisions, sent = scheduler.schedule_iteration, [], {}
    scheduler.schedule_iteration = lambda now: decisions.append(schedule(now)) or decisions[-1]

    for arrived, _ in run.steps():
        for new in arrived:
            lengths = {"prompt_tokens": len(new.prompt), "output_tokens": len(new.output)}
            scheduler.add_request(
                Request(request_id=new.id, arrived_at=new.arrival_ms / 1000, prompt_token_ids=new.prompt, **lengths)
            )
        # One turn of its event loop, which would otherwise want every arrival in advance.
        simulator.current_time, passes = run.now / 1000, len(simulator.iteration_records)
        simulator._handle_iteration()
        simulator.event_queue.clear()
        decision = decisions.pop()
        for request in decision.preempted_requests:
            run.preempted(request.request_id)
        for request, _ in decision.prefill_requests:
            run.admitted(request.request_id, reused_input_tokens=request.cached_prefix_tokens)

        run.now += 1000 * sum(record.duration for record in simulator.iteration_records[passes:]) or 5
        for request in decision.decode_requests:
            # After a preemption it decodes from the start, and a client would not be sent those tokens again.
            if request.decoded_tokens > sent.get(request.request_id, 0):
                sent[request.request_id] = request.decoded_tokens
                run.token(request.request_id)
            if request.is_finished:
                run.end(request.request_id)

    cached = memory.prefix_cache.node_map.values() if memory.prefix_cache else ()
    run.event(
        "worker_final",
        used_blocks=memory.num_used_gpu_blocks - sum(not node.ref_count for node in cached),
        requests=[request.request_id for request in (*scheduler.running_batch, *scheduler.waiting_queue)],
    )


def build(settings: dict) -> Simulator:
    hardware = get_hardware_profile("a100")
    latency, memory = RooflineLatencyModel(hardware), BlockManager(hardware, cpu_memory_gb=0)
    memory.total_gpu_blocks = settings["num_gpu_blocks"]
    memory.free_gpu_blocks = list(range(memory.total_gpu_blocks))
    policy = CacheAwareScheduler if settings["enable_prefix_caching"] else FCFSScheduler
    return Simulator(hardware, policy(memory, latency, PreemptionHandler(memory, latency), settings["max_num_seqs"]))
