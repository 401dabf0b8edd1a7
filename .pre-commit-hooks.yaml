- id: harness-validate
  name: harness validate
  description: Check conformance cases and specs without running them.
  entry: harness validate
  language: python
  files: '(?i)(\.case|(^|[/.])spec)\.ya?ml$'
