import pytest

CONFIG = "config/opkiln/config.toml"


def store(node, **variables):
    return node.report("daemon", "status", status=1, **variables)["store"]


def test_the_environment_wins_over_the_config_file_and_that_over_the_default(node):
    home = node.folder / "home"
    unset = {"OPKILN_CACHE_DIR": None, "XDG_CACHE_HOME": None, "HOME": home}
    assert store(node, **unset) == f"{home}/.cache/opkiln"
    node.write(CONFIG, "").write_bytes(
        '\ufeffcache_dir\t=\t"~/kiln"\r\nmax_size = "1.5 GiB"\r\n'.encode()
    )
    assert store(node, **unset) == f"{home}/kiln"
    assert store(node) == str(node.store)


def test_the_working_directory_sets_nothing(node):
    for name in ("config.toml", "opkiln/config.toml", ".config/opkiln/config.toml"):
        node.write(name, "nonsense = 1")
    assert store(node, XDG_CONFIG_HOME=".", HOME=".") == str(node.store)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('max_sise = "1G"', "'max_sise' is not a known key. The nearest is 'max_size'"),
        ('max_size = "lots"', "'max_size' is 'lots', but must be a size"),
        ("remote = 5", "'remote' must be a string"),
        ('trusted_keys = "a.pub"', "'trusted_keys' must be a list of strings"),
    ],
)
def test_a_mistake_in_the_config_file_names_file_and_line(kiln, line, words):
    path = kiln.node.write(CONFIG, f"no_compile = false\n{line}\n")
    assert f"{path}:2: {words}" in kiln.error("cpu_adam")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_SIZE", "5X"),
        ("IDLE_TIMEOUT", "-1"),
        ("COMPILE_TIMEOUT", "10min"),
        ("NO_COMPILE", "maybe"),
        ("CPU", "avx2"),
    ],
)
def test_a_wrong_variable_is_named(kiln, name, value):
    assert f"OPKILN_{name} is '{value}', but must be" in kiln.error(
        "cpu_adam", {f"OPKILN_{name}": value}
    )


def test_a_cpu_target_that_cannot_run_here_is_refused(kiln):
    assert "prewarm --cpu armv8-a" in kiln.error("cpu_adam", {"OPKILN_CPU": "armv8-a"})


def test_no_compile_makes_a_miss_an_error_with_its_remedy(kiln):
    assert "`opkiln prewarm cpu_adam --cpu " in kiln.error("cpu_adam", {"OPKILN_NO_COMPILE": 1})
    kiln.node.opkiln("prewarm", "cpu_adam")
    kiln.load("cpu_adam", {"OPKILN_NO_COMPILE": 1})
    assert kiln.compiles() == 1
