"""A function skips the shape checks for a repeated shape, and nothing else."""

import numpy as np
import pytest

import proxkit as pk


@pytest.mark.parametrize("size", [4, 20_000])
@pytest.mark.parametrize("build", [pk.L1, lambda w: pk.L2Norm().shift(w), lambda w: pk.Halfspace(w, -1.0)])
def test_bad_input_is_refused_after_a_valid_call(build, size):
    f, v = build(np.ones(size)), np.arange(size, dtype=float)
    assert f.prox(v).tolist() == f.prox(v).tolist() and f.prox(v.astype(np.float32)).dtype == np.float32
    with pytest.raises(ValueError, match="v contains NaN"):
        f.prox(np.where(v == 3, np.inf, v))
    with pytest.raises(ValueError, match=r"v (must have|does not fit)"):
        f.prox(v[1:])
    with pytest.raises(ValueError, match="step must be"):
        f.prox(v, np.nan)


def test_specialization_follows_the_shape():
    f = pk.GroupL2(2) + pk.L1()
    assert [f(np.resize([3.0, 4.0], size)) for size in (2, 2, 4, 4, 2)] == [12, 12, 24, 24, 12]
