"""What those who run a team store see, and the mistakes that they make."""

import time

from team.frames import unpacked
from team.ops import counts, load, prewarm
from team.servers import PASSWORD, free_ports


def test_prewarm_tells_built_fetched_and_published_apart(shared, publisher, reader):
    builder, node = publisher(**shared), reader(**shared)
    path = builder.write("k.cu", "__global__ void k(float* x) { *x = 1; }")
    summary = builder.opkiln("prewarm", path, "--arch=9.0").stderr.splitlines()[-1]
    assert summary.startswith("2 built in") and "2 published" in summary
    assert "drivers for CUDA 1" in summary
    rows = builder.report("prewarm", path, "--arch=8.0")
    assert [(row["state"], row["published"]) for row in rows] == [
        ("cached", False),
        ("built", True),
    ]

    result = node.opkiln("prewarm", path, "--arch=9.0;7.5")
    assert result.stdout.count(", fetched)") == 2 and "1 built, 2 fetched" in result.stderr
    assert "OPKILN_SIGNING_KEY" in result.stderr
    rows = node.report("prewarm", path, "--arch=8.0")
    assert [(row["state"], row["fetched"]) for row in rows] == [("cached", False), ("cached", True)]


def test_sources_are_not_published(shared, publisher, reader, tmp_path):
    builder = publisher(**shared)
    builder.write("n.h", "// private header\n#define N 1")
    path = builder.write(
        "k.cu", '#include "n.h"\n// private text\n__global__ void k(int* x) { *x = N; }'
    )
    builder.opkiln("prewarm", path, "--arch=9.0")
    published = [unpacked(each.read_bytes()) for each in tmp_path.glob("shared/v1/*/*")]
    assert len(published) == 4 and not any(b"private" in each for each in published)
    reader(**shared).opkiln("prewarm", path, "--arch=9.0", "--check")


def test_a_mistyped_folder_does_not_pass_in_silence(publisher, reader, tmp_path):
    typo = {"OPKILN_REMOTE": (tmp_path / "typo").as_uri()}
    assert "no such folder" in reader(**typo).opkiln("doctor", status=1).stdout
    assert "no such folder" in load(reader(**typo))
    builder = publisher()
    prewarm(builder)
    builder.opkiln("doctor", status=1, **typo)
    assert not (tmp_path / "typo").exists()
    assert f"made the folder {tmp_path}/typo" in prewarm(builder, **typo).stderr


def test_a_remote_with_no_scheme_gives_one_error(publisher):
    result = prewarm(publisher(OPKILN_REMOTE="/mnt/ops"), status=1)
    assert result.stdout == "" and result.stderr.count("\n") == 1 and "file:///" in result.stderr


def test_doctor_finds_a_dead_store_a_missing_right_and_a_missing_key(
    scripted, publisher, reader, keys
):
    def problems(node):
        return " ".join(node.report("doctor", status=None)["problems"])

    dead = f"http://me:{PASSWORD}@127.0.0.1:{free_ports(1)[0]}"
    text = reader(OPKILN_REMOTE=dead, OPKILN_REMOTE_TIMEOUT=0.2).opkiln("doctor", status=1).stdout
    assert "cannot use the remote cache" in text and "a password" in text and PASSWORD not in text

    server = scripted()
    node = reader(OPKILN_REMOTE=server.url)
    prewarm(publisher(OPKILN_REMOTE=server.url))
    load(node)
    assert "remote cache" not in problems(node)
    node.env["OPKILN_TRUSTED_KEYS"] = keys / "other.pub"
    assert "no signer" in problems(node)
    server.script = lambda request: request.command == "PUT" and (403, {})
    assert "cannot publish" in problems(publisher(OPKILN_REMOTE=server.url))


def test_a_server_that_neither_lists_nor_deletes_can_withdraw(scripted, publisher, reader):
    server = scripted()
    builder = publisher(OPKILN_REMOTE=server.url)
    prewarm(builder)
    before = dict(server.objects)
    unsigned = reader(OPKILN_REMOTE=server.url)
    load(unsigned)
    assert "OPKILN_SIGNING_KEY" in unsigned.opkiln("rm", "--remote", "answer.cpp", status=1).stderr
    result = builder.opkiln("rm", "--remote", "answer.cpp")
    assert "no listing" in result.stderr and "1 artifacts stay" in result.stdout
    load(reader(OPKILN_REMOTE=server.url, OPKILN_NO_COMPILE=1), status=1)
    # A release that knows nothing of withdrawals publishes the record again.
    key = next(name for name in before if name.endswith(".index"))[: -len("index")]
    server.objects[key + "2"] = before[key + "0"]
    load(reader(OPKILN_REMOTE=server.url, OPKILN_NO_COMPILE=1), status=1)


def test_local_records_are_removed_by_name_id_or_age(node):
    for answer in (1, 2):
        load(node, answer)
    node.opkiln("prewarm", node.write("other.cpp", 'extern "C" void other() {}'))
    assert "'answr.cpp'" in node.opkiln("rm", "other.cpp", "answr.cpp", status=1).stderr
    assert "90d" in node.opkiln("rm", "--older-than=90", status=2).stderr
    node.opkiln("rm", status=2)
    node.opkiln("rm", "--older-than=1d")
    assert len(node.report("ls")) == 3
    node.opkiln("rm", node.report("ls", "answer.cpp")[0]["id"][:12])
    load(node, 1)
    load(node, 2)
    assert counts(node, "compiles") == (4,)
    node.opkiln("rm", "answer.cpp")
    time.sleep(1.1)
    assert "Removed 1" in node.opkiln("rm", "--older-than=0s").stdout


def test_help_has_the_comments_though_no_record_does(shared, publisher, reader, tmp_path):
    builder = publisher(**shared)
    header = '/**\n * Private, in a header.\n *\n *   Indented.\n */\nextern "C" void second();'
    builder.write("second.h", header)
    text = '\ufeff#include "second.h"\n// Private,\n// in two lines.\nextern "C" void first() {}\n'
    path = builder.write("op.cpp", text + "void second() {}")
    builder.opkiln("prewarm", path)
    assert not any(
        b"Private" in unpacked(each.read_bytes()) for each in tmp_path.glob("shared/*/*/*")
    )
    code = f"import opkiln; op = opkiln.load_op('{path}')\n"
    code += "print([op.first.__doc__, op.second.__doc__])"
    shown = reader(**shared, OPKILN_NO_COMPILE=1).python(code).stdout
    assert shown == repr(["Private,\nin two lines.", "Private, in a header.\n\n  Indented."]) + "\n"
