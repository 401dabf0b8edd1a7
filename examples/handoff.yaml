# yaml-language-server: $schema=../schemas/spec.schema.json
# One prefill worker hands each request's KV to one of two decode workers.
version: 1
topology:
  kind: disaggregated
  prefill: {initial_workers: 1}
  decode: {initial_workers: 2}
engine:
  rank:
    backend: vllm
    kv_transfer_bytes_per_token: 131072
    kv_transfer_bandwidth: 64  # GB/s
    kv_transfer_timing_mode: destination_missing
sla: {ttft_ms: 100}
trace: {path: chat.jsonl}
