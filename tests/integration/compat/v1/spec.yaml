version: 1
topology: {kind: disaggregated, prefill: {initial_workers: 1}, decode: {initial_workers: 2}}
engine:
  rank:
    backend: sglang
    block_size: 4
    num_gpu_blocks: 32
    kv_transfer_bytes_per_token: 1000000
    kv_transfer_bandwidth: 1
    kv_transfer_timing_mode: destination_missing
    timing_model: {type: fixed, prefill_ms: 10, decode_ms: 2}
sla: {ttft_ms: 50}
capture: {tokens: true, blocks: true}
trace_block_size: 4
requests:
  - {id: first, arrival_time_ms: 0, input_tokens: 8, output_tokens: 2, hash_ids: [1, 2]}
  - {id: second, arrival_time_ms: 100, input_tokens: 10, output_tokens: 3, hash_ids: [1, 2, 3]}
