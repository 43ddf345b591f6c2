from team.conftest import keys, publisher, reader, shared  # noqa: F401
