version: 1
default_policy_family: all
uncached_isl_buckets:
  - {min_tokens: 0, bucket: short}
  - {min_tokens: 64, bucket: long}
policy_classes:
  - {name: quick, quantum: 300, policy_family: all, cache_bucket: short, prefill_busy_threshold: 128}
  - {name: bulk, quantum: 100, policy_family: all, cache_bucket: long, queue_policy: wspt}
