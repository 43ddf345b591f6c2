import threading

import pytest
from support.archive_site import Site
from support.user import User


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path / "user")
    yield user
    user.stop()


@pytest.fixture
def site(user):
    user.env.update(http_proxy=None, HTTP_PROXY=None, no_proxy=None, NO_PROXY=None)
    with Site() as site:
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.released.set()
        site.shutdown()
