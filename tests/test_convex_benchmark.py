"""The two forms of each benchmark model agree, and the scorer detects wrong answers."""

import numpy as np
import pytest

from benchmarks.convex_models import BUILDERS, build_model
from benchmarks.convex_runner import Scorer
from benchmarks.convex_solvers import Answer

IMAGE_MODELS = {"tgv", "ct", "tv_l1", "poisson_deconvolution", "mri"}


@pytest.mark.parametrize("name", BUILDERS)
def test_both_forms_have_the_same_objective(name):
    if name in IMAGE_MODELS:
        pytest.importorskip("skimage")
    model = build_model(name, size=0.05).perturb_data()
    objective, rng = model.build_objective(), np.random.default_rng(0)
    x = rng.random(objective.domain.shape if model.x0 is None else model.x0.shape)
    x = x @ x.T + np.eye(len(x)) if name in ("graphical_lasso", "nearest_correlation") else x
    objective, x = objective.validate_input("x", x + 1j * x[::-1] if name == "mri" else x)
    value, violation = model.build_formulation().evaluate_solution(x)
    assert objective.compute_value(x) == pytest.approx(value, rel=1e-10)
    assert (objective.compute_violation(x) > 0) == (violation > 0)


def test_scorer_detects_false_successes_and_false_gaps():
    model = build_model("convex_regression", size=0.02)
    line = np.zeros(20)
    scorer = Scorer(model, model.data @ model.data * (1 - 5e-7))
    assert scorer.score_answer(Answer(line, "optimal", gap=1.0), 0)[3:] == (True, False)
    assert scorer.score_answer(Answer(line, "optimal", gap=0.0), 0).is_wrong
    assert scorer.score_answer(Answer(model.data, "optimal"), 0).is_wrong
    assert scorer.score_answer(Answer(line, "infeasible"), 0).is_wrong
    assert scorer.score_answer(Answer(model.data, "max_iter"), 0)[3:] == (False, False)
