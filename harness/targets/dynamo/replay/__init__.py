"""The `dynamo-offline` and `dynamo-online` targets: Dynamo's replays, in a child process."""
