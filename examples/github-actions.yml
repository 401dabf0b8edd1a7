# Runs a repository's conformance cases. Copy it to .github/workflows/conformance.yml, after `harness init`.
name: Conformance

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # Fill in: anything that pip can install. Pin a commit, since a new invariant can change a verdict.
  HARNESS_SOURCE: git+https://git.example.com/replay-harness.git@COMMIT
  # Cases are small, so compiling the replayer would take longer than it saves.
  HARNESS_COMPILE: "0"

jobs:
  conformance:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install replay-harness
        run: pip install "$HARNESS_SOURCE"

      # To test your own system, build or start it here, and add these options below:
      #   --conformance-target command:./my-adapter    (or the URL of your server)
      #   --conformance-known=known.yaml               (the failures that you accept for now)
      - name: Run the cases
        run: pytest --conformance --junitxml=conformance.xml --conformance-report=conformance.html

      - name: Keep the report, and the logs and page of each failure
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: conformance
          path: |
            conformance.xml
            conformance.html
            conformance-failures/
