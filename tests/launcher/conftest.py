import pytest
from support.node import COMMAND
from support.user import User


class Builder(User):
    def cc(self, *command, **options):
        return self.run(COMMAND, "cc", *command, **options)

    def under_run(self, *command, **options):
        return self.run(COMMAND, "run", "--", *command, **options)

    def counts(self):
        stats = self.stats()
        return stats["compiles"], stats["local_hits"]

    def read(self, name):
        return (self.folder / name).read_bytes()


@pytest.fixture
def builder(tmp_path):
    builder = Builder(tmp_path / "user")
    yield builder
    builder.stop()
