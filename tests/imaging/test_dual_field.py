"""The NumPy operators of deblurring, which index the flattened image, against whole-array operations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from proxkit.engines.total_variation.dual_update import DualPair, DualUpdate
from proxkit.engines.total_variation.operators import DeviceTVOperators, NumPyTVOperators


@pytest.mark.parametrize("is_isotropic", [True, False])
@pytest.mark.parametrize("shape", [(1, 2500), (1, 3, 1500), (3, 700, 2), (2, 3, 40, 30)])
def test_operators_match_on_images_of_several_blocks(shape, is_isotropic):
    rng, update = np.random.default_rng(0), DualUpdate(0.1, 0.9, 0.3, 2.2, -1.2, -0.4)
    operators, reference = NumPyTVOperators(shape, is_isotropic), DeviceTVOperators(shape, is_isotropic)
    pair = DualPair(*(reference.gradient.apply_forward(rng.standard_normal(shape)) for _ in range(2)))
    u = rng.standard_normal(shape)

    assert_allclose(
        operators.apply_gradient_adjoint(pair.dual), reference.apply_gradient_adjoint(pair.dual), atol=1e-13
    )
    expected = reference.update_dual_field(pair, u, update, 1.5)
    assert_allclose(operators.update_dual_field(pair, u, update, 1.5), expected, atol=1e-13)
