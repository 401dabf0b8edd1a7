"""The `dynamo-offline` target: Dynamo's own offline replay, in a child process."""

from harness.targets.dynamo_offline.target import DynamoOfflineTarget

__all__ = ["DynamoOfflineTarget"]
