import pytest

from harness.targets.dynamo_offline import DynamoOfflineTarget


@pytest.fixture(scope="package")
def dynamo():
    with DynamoOfflineTarget() as target:
        yield target
