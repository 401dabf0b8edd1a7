"""The `dynamo` target: Dynamo's frontend and mocker workers, as real processes."""
