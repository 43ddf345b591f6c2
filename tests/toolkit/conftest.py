import pytest
from support.user import User


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path / "user")
    yield user
    user.stop()
