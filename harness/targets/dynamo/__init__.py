"""The `dynamo` target: Dynamo's frontend and mocker workers, as real processes."""

from harness.targets.dynamo.target import DynamoTarget

__all__ = ["DynamoTarget"]
