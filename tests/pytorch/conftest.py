import pytest


@pytest.fixture(autouse=True)
def seed_torch():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    torch.set_num_threads(1)
    torch.manual_seed(0)
