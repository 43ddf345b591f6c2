"""Device code and a prewarm list, as each format version stored them. Never rewrite a fixture."""

from pathlib import Path

from support.driver import environment

V1 = Path(__file__).parent / "fixtures/v1"


def test_a_bundle_of_kernels_from_version_1_serves(make_node):
    node = make_node(
        OPKILN_TRUSTED_KEYS=V1 / "fill.pub",
        OPKILN_NO_COMPILE=1,
        **environment("9.0", "13.0", launches="run-or-drop"),
    )
    node.opkiln("import", V1 / "fill.bundle")
    node.opkiln("prewarm", "--check", "--file", V1 / "ops.toml")
    code = f"""
        import opkiln
        from support.devices import SimulatedGpu
        from support.driver import Driver

        gpu = SimulatedGpu(Driver())
        x = gpu.zeros(3, "int32")
        with gpu.driver.recording() as calls:
            opkiln.load_op({str(V1 / "fill.cu")!r})["fill<int>"][1, 3](x)
        print(*(call["kernel"] for call in calls.launches()))
    """
    # It holds only machine code, which the simulator loads but cannot run.
    assert node.python(code).stdout == "_Z4fillIiEvPT_i\n"
