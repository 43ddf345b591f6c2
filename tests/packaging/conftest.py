import pytest


@pytest.fixture
def main_job():
    """One step of Adam from zero state moves each parameter by the learning rate."""
    return """if True:
        import numpy as np, opkiln
        p, g, m, v = (np.full(1000, value, np.float32) for value in (1, 3, 0, 0))
        opkiln.load_op("cpu_adam").step(p, g, m, v, step=1, lr=0.25, beta1=0.9, beta2=0.999,
                                        eps=1e-8, weight_decay=0.0, adamw=True)
        np.testing.assert_allclose(p, 0.75, rtol=1e-5)
        print(opkiln.__file__)
    """
