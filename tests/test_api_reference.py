"""The numpydoc docstrings list every parameter and fitted attribute of the public API, and have examples."""

import doctest
import inspect
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, is_classifier

import proxkit as pk
from docs.generate import get_public_objects, get_user_methods

# ConvergenceWarning is scikit-learn's class.
EXPORTS = {name: export for name, export in get_public_objects().items() if export is not pk.ConvergenceWarning}
CLASSES = [name for name, export in EXPORTS.items() if inspect.isclass(export)]
FUNCTIONS = [name for name in EXPORTS if name not in CLASSES]
ESTIMATORS = [name for name in CLASSES if issubclass(EXPORTS[name], BaseEstimator)]


def parse_section_names(docstring, *titles):
    """Return the names that the numpydoc sections with these titles define."""
    parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.cleandoc(docstring or ""), flags=re.MULTILINE)
    body = "\n".join(text for title, text in zip(parts[1::2], parts[2::2], strict=True) if title in titles)
    entries = re.findall(r"^([\w*\\][\w*\\, ]*?)(?: :.*)?$", body, flags=re.MULTILINE)
    return {name.strip(" *\\") for entry in entries for name in entry.split(",")}


def find_undocumented_parameters(function, docstring, titles=("Parameters",)):
    names = {name for name in inspect.signature(function).parameters if name != "self" and not name.startswith("_")}
    return sorted(names - parse_section_names(docstring, *titles))


def fit_estimator(name):
    arguments = {"PathCV": (pk.Lasso(),), "GroupLasso": (2,), "SparseGLM": ("squared", pk.L1())}.get(name, ())
    estimator = EXPORTS[name](*arguments)
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((40, 4)), columns=list("abcd"))
    y = rng.poisson(np.exp(X["a"].to_numpy())).astype(float)
    if is_classifier(estimator):
        y = y > 1
    elif name == "MultiTaskLasso":
        y = np.column_stack([y, -y])
    elif name == "CoxLasso":
        y = np.column_stack([y, y < 3])
    return estimator.fit(X, y)


def test_undocumented_parameters_are_detected():
    def example(self, x, y, z, tol, *args, **options):
        """Summary that mentions z.

        Parameters
        ----------
        x, y : float
            The description mentions
            tol : but does not define it.
        **options
            Keyword arguments.

        Returns
        -------
        z : float
        """

    assert find_undocumented_parameters(example, example.__doc__) == ["args", "tol", "z"]


@pytest.mark.parametrize("name", EXPORTS)
def test_parameters_are_documented(name):
    export = EXPORTS[name]
    assert export.__doc__
    # The constructor parameters of a record, such as Result, are its attributes.
    titles = ("Parameters", "Attributes") if name in CLASSES and name not in ESTIMATORS else ("Parameters",)
    assert find_undocumented_parameters(export, export.__doc__, titles) == []


@pytest.mark.parametrize("name", CLASSES)
def test_method_parameters_are_documented(name):
    undocumented = {}
    for method_name in get_user_methods(EXPORTS[name]):
        method = getattr(EXPORTS[name], method_name)
        docstring = inspect.getdoc(method)
        if missing := find_undocumented_parameters(method, docstring) if docstring else ["the docstring"]:
            undocumented[method_name] = missing
    assert undocumented == {}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_fitted_attributes_are_documented(name):
    estimator = fit_estimator(name)
    attributes = {key for key in dir(estimator) if re.fullmatch(r"[a-zA-Z]\w*_", key) and hasattr(estimator, key)}
    assert attributes
    assert sorted(attributes - parse_section_names(EXPORTS[name].__doc__, "Attributes")) == []


@pytest.mark.parametrize("name", ESTIMATORS + FUNCTIONS)
def test_docstring_has_example(name):
    assert doctest.DocTestParser().get_examples(EXPORTS[name].__doc__ or "")
