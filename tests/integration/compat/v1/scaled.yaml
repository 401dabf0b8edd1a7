version: 1
topology: {kind: aggregated, workers: {initial_workers: 1, startup_delay_ms: 5}}
engine: {rank: {block_size: 4, timing_model: {type: fixed, prefill_ms: 10, decode_ms: 2}}}
adapters:
  placement: {provider: kv_router, config: {router_policy_config: router-policy.yaml}}
  scaling: {provider: scripted, config: {steps: [{at_ms: 1, target_decode: 2}]}}
requests:
  - {id: only, arrival_time_ms: 0, input_tokens: 8, output_tokens: 2}
