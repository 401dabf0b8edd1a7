version: 1
divergences:
  - target: "command:*"
    cells: [engine/eviction]
    rules: [exact, expect]
    message_contains: kv_removed
    reason: Our cache evicts the newest block first.
