version: 1
description: A second request reuses the prompt blocks that the first one left in the cache.
axes:
  engine_type: [vllm]
spec:
  topology: {kind: aggregated, workers: {initial_workers: 1}}
  engine:
    rank:
      block_size: 4
      num_gpu_blocks: 16
      timing_model: {type: fixed, prefill_ms: 10, decode_ms: 2}
  max_in_flight: 1
  trace_block_size: 4
  requests:
    - {id: cold, arrival_time_ms: 0, input_tokens: 8, output_tokens: 2, hash_ids: [1, 2]}
    - {id: warm, arrival_time_ms: 0, input_tokens: 10, output_tokens: 2, hash_ids: [1, 2, 3]}
expect:
  requests:
    - {id: cold, status: completed, output_length: 2, first_reuse: 0}
    - {id: warm, status: completed, output_length: 2, first_reuse: 8}
  events:
    - {kind: preempted, count: 0}
    - {kind: token, request: warm, at_ms: [26, 28]}
  order:
    - sequence: [{kind: kv_stored, request: cold}, {kind: admitted, request: warm}]
