import pytest
from support.node import Node
from team.servers import Nginx, ScriptedServer


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name in ("team", "other"):
        Node(folder).opkiln("keygen", name)
    return folder


@pytest.fixture
def publisher(make_node, keys):
    return lambda **settings: make_node(OPKILN_SIGNING_KEY=keys / "team.key", **settings)


@pytest.fixture
def reader(make_node, keys):
    return lambda **settings: make_node(OPKILN_TRUSTED_KEYS=keys / "team.pub", **settings)


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "shared").mkdir()
    return {"OPKILN_REMOTE": (tmp_path / "shared").as_uri()}


@pytest.fixture
def nginx(tmp_path_factory):
    server = Nginx(tmp_path_factory.mktemp("nginx"))
    yield server
    server.stop()


@pytest.fixture
def scripted():
    servers = []

    def start(*script):
        servers.append(ScriptedServer(*script))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
