import pytest

from harness.targets.dynamo.replay.offline import DynamoOfflineTarget


@pytest.fixture(scope="package")
def dynamo():
    with DynamoOfflineTarget() as target:
        yield target
