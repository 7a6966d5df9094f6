"""Selection of back ends and of the engines' implementations."""

import numpy as np
import pytest
import scipy.sparse as sp

import proxkit as pk
from proxkit.backends import get_backend
from proxkit.backends.array_api import ArrayAPIBackend
from proxkit.backends.numpy import NumPyBackend
from tests.devices.conftest import AVAILABLE_DEVICES, DEVICES


@pytest.mark.parametrize("name", DEVICES)
def test_available_device_is_under_test(name):
    if name not in AVAILABLE_DEVICES:
        pytest.skip(f"{name} is not installed or has no GPU, so tests/devices has no cases for it")
    device = DEVICES[name]()
    assert device.to_host(device.to_device([1.0, 2.0])).tolist() == [1.0, 2.0]


@pytest.mark.parametrize("value", [np.zeros(1), np.float32(1), 1.0, None, [1.0], sp.eye_array(2)])
def test_host_objects_use_the_numpy_backend(value):
    assert isinstance(get_backend(value), NumPyBackend)


def test_problem_uses_the_backend_of_x0(device):
    backend = pk.CompositeProblem(pk.L1(), device.example).backend
    assert isinstance(backend, ArrayAPIBackend) and backend is get_backend(device.example)


def test_specialized_backend_falls_back_to_its_base_class():
    class SpecializedBackend(ArrayAPIBackend):
        pass

    backend, table = SpecializedBackend(), {NumPyBackend: "numpy", ArrayAPIBackend: "generic"}
    assert backend.select_implementation(table) == "generic"
    assert backend.select_implementation(table | {SpecializedBackend: "fused"}) == "fused"
