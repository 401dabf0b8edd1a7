import pytest

from harness.targets.dynamo_offline import DynamoOfflineTarget

pytest.register_assert_rewrite("tests.parity.support")


@pytest.fixture(scope="package")
def dynamo():
    with DynamoOfflineTarget() as target:
        yield target
