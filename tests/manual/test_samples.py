"""The manual's samples. Those that need Slurm, a real package or the wheel run in those suites."""

import numpy as np
import opkiln
import pytest
from support.installs import shared_data
from support.numerics import assert_close, rounded
from support.pages import MANUAL, PAGES, follow, samples, unnamed
from team.servers import PASSWORD, Nginx


def unmarked(page):
    """Of an earlier release's samples, those that today's pages still run are left out."""
    today = [] if page in MANUAL else [s for each in [*MANUAL, "README.md"] for s in samples(each)]
    wanted = [sample for sample in samples(page) if not sample.test and sample.language != "text"]
    return [sample for sample in wanted if sample.file or sample not in today]


@pytest.mark.parametrize("page", list(filter(unmarked, PAGES)), ids=lambda page: page.stem)
def test_a_page_from_top_to_bottom(page, make_reader):
    reader = make_reader(page.stem)
    if any("pkg-config" in sample.text for sample in unmarked(page)):
        reader.install_the_c_library()
    follow(reader, unmarked(page))


def test_the_manuals_kernels(cuda_device, node, marked_samples):
    (program,) = unnamed(marked_samples)
    x = cuda_device.empty(32)
    exec(program, {"x": x})
    assert cuda_device.read(x).tolist() == [4.5] * 32


def test_softsigns_kernels(cuda_device, node):
    """Where there is no GPU, following the chapter runs only its host code."""
    follow(node, [sample for sample in samples("docs/writing-ops.md") if sample.file])
    folder = node.folder / "softsign"
    op, values = opkiln.load_op(folder), rounded(np.linspace(-9, 9, 300), "float32")
    x, y, dx = cuda_device.tensor(values), cuda_device.empty(300), cuda_device.empty(300)
    op.softsign(x, y, 300)
    op.softsign_gradient(x, x, dx, 300)
    assert_close(cuda_device.read(y), values / (1 + abs(values)), "float32")
    assert_close(cuda_device.read(dx), values / (1 + abs(values)) ** 2, "float32")


def test_the_manuals_toolkit_commands(make_reader, marked_samples):
    reader = make_reader()
    reader.env["XDG_DATA_HOME"] = data = shared_data()
    follow(reader, marked_samples, hidden=True)
    assert reader.opkiln("toolkit", "path", hidden=True).stdout.startswith(str(data))


def test_the_manuals_nginx_configuration(make_node, tmp_path, marked_samples):
    (location,) = unnamed(marked_samples)
    location = location.replace("/srv", "root").replace("/etc/nginx/publishers", "users")
    server = Nginx(tmp_path / "nginx", location)
    address = f"127.0.0.1:{server.plain_port}/opkiln"
    try:
        publisher = make_node(OPKILN_REMOTE=f"http://me:{PASSWORD}@{address}")
        publisher.opkiln("keygen", "team")
        publish = ["prewarm", publisher.write("one.cpp", 'extern "C" int one() { return 1; }')]
        anonymous = {"OPKILN_REMOTE": f"http://{address}"}
        publisher.opkiln(*publish, OPKILN_SIGNING_KEY="team.key", **anonymous, status=1)
        publisher.opkiln(*publish, OPKILN_SIGNING_KEY="team.key")
        reader = make_node(OPKILN_TRUSTED_KEYS=publisher.folder / "team.pub", **anonymous)
        reader.opkiln(*publish, "--check")
        assert "one.cpp" in reader.opkiln("ls", "--remote").stdout
    finally:
        server.stop()


def test_the_manuals_base_cache(make_reader, marked_samples):
    reader = make_reader()
    (dockerfile,) = unnamed(marked_samples)
    run, env = dockerfile.replace("/opt/", f"{reader.folder}/").splitlines()
    reader.run("sh", "-ec", run.removeprefix("RUN "))
    name, value = env.removeprefix("ENV ").split("=")
    job = "import opkiln; assert opkiln.load_op('./my_op').answer() == 42"
    reader.python(job, OPKILN_NO_COMPILE=1, **{name: value})
