"""The manifests against the API's schema, and their commands outside any cluster."""

import os
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from prewarm.ops import built
from support.node import COMMAND

MANIFESTS = Path(__file__).parents[2] / "packaging/kubernetes"


def read(name):
    return yaml.safe_load((MANIFESTS / name).read_text())


def validate(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize("name", sorted(path.name for path in MANIFESTS.iterdir()))
def test_the_schema_accepts_the_manifest_but_not_a_misspelt_one(name):
    manifest = read(name)
    validate(manifest)
    manifest["spec"]["template"]["spec"]["containers"][0]["comand"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(manifest)


def test_the_daemon_set_fetches_what_the_job_built(make_node, node, team):
    source = node.write("answer.cpp", 'extern "C" int answer() { return 42; }')
    job = read("job.yaml")["spec"]
    assert job["parallelism"] == job["completions"]
    (container,) = job["template"]["spec"]["containers"]
    pods = []
    for index in map(str, range(job["completions"])):
        arguments = [word.replace("$(JOB_COMPLETION_INDEX)", index) for word in container["args"]]
        assert f"--shard={index}/{job['completions']}" in arguments
        pods.append(make_node(**team).start(COMMAND, *container["command"][1:], *arguments, source))
    assert len(built("".join(pod.communicate()[0] for pod in pods))) == 2
    assert not any(pod.returncode for pod in pods)

    fill = read("daemonset.yaml")["spec"]["template"]["spec"]["initContainers"][0]
    variables = {each["name"]: each["value"] for each in fill["env"]}
    variables.update(OPKILN_TRUSTED_KEYS=node.folder / "team.pub", OPKILN_CACHE_DIR=node.store)
    variables.update(OPKILN_REMOTE=team["OPKILN_REMOTE"])
    node.opkiln(*fill["command"][1:], *fill["args"], source, **variables)
    assert node.stats()["remote_hits"] == 2


def test_a_store_in_an_empty_dir_caches_and_serves_as_a_base(node, op, make_node):
    volume = node.folder / "volume"
    volume.mkdir()
    volume.chmod(0o777)
    node.opkiln("prewarm", op / "host.cpp", OPKILN_CACHE_DIR=volume)
    make_node().opkiln("prewarm", op / "host.cpp", "--check", OPKILN_BASE_CACHE=volume)
    assert [path.stat().st_mode & 0o777 for path in volume.iterdir()] == [0o700]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can join a group that has no name")
def test_a_home_volume_that_belongs_to_the_pods_fs_group_caches(node, op):
    node.opkiln("prewarm", op / "host.cpp")
    # What the kubelet does each time that it mounts the volume.
    node.run("chgrp", "-R", "54321", node.store)
    node.run("chmod", "-R", "g+rwX", node.store)
    check = [COMMAND, "prewarm", op / "host.cpp", "--check"]
    node.run("setpriv", "--groups=54321", *check)
    assert "other users can write" in node.run(*check, status=1).stderr
