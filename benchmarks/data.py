"""Seeded inputs and public data sets. Imports only NumPy, SciPy and scikit-learn, which every environment has."""

import csv
import functools
import os
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from scipy.signal import lfilter
from sklearn.datasets import load_svmlight_file

DATA_VARIABLE = "PROXKIT_DATA"


def _draw_linear_response(rng, X, informative, snr):
    signal = X[:, informative] @ rng.standard_normal(len(informative))
    return signal + rng.standard_normal(len(signal)) * signal.std() / snr**0.5 + 1.0


def make_dense(n, p, *, rho=0.5, pattern="chain", support=50, snr=5.0, order="C", seed=0):
    """Gaussian columns with AR(1) correlation if `pattern` is "chain", and equicorrelated otherwise."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p))
    if pattern == "chain":
        X = lfilter([(1 - rho**2) ** 0.5], [1, -rho], X, axis=1)
    else:
        X = (1 - rho) ** 0.5 * X + rho**0.5 * rng.standard_normal((n, 1))
    return np.asarray(X, order=order), _draw_linear_response(rng, X, rng.choice(p, support, replace=False), snr)


def make_text(n, p, *, word_count=100, support=100, snr=5.0, tfidf=True, layout="csc", seed=0):
    """Documents of Zipf-distributed words: counts, or TF-IDF with unit rows."""
    rng = np.random.default_rng(seed)
    frequency = 1 / (np.arange(p) + 10.0)
    terms = rng.choice(p, n * word_count, p=frequency / frequency.sum())
    entries = np.repeat(np.arange(n, dtype=np.int32), word_count), terms.astype(np.int32)
    X = sp.csr_matrix((np.ones(len(terms)), entries), shape=(n, p))
    if tfidf:
        X = X @ sp.diags(np.log((1 + n) / (1 + X.getnnz(axis=0))) + 1)
        X = sp.diags(1 / sp.linalg.norm(X, axis=1)) @ X
    X = X.asformat(layout).sorted_indices()
    return X, _draw_linear_response(rng, X, rng.choice(p // 25, support, replace=False), snr)


def make_warm_up_data(X):
    """A small problem that is sparse, tall or wide as `X` is, and so compiles the same kernels."""
    if sp.issparse(X):
        return make_text(200, 2500, word_count=20, support=5)
    return make_dense(60, 40 if X.shape[0] > X.shape[1] else 900, support=5)


def make_sparse(n, p, *, density, support=100, snr=5.0, layout="csc", seed=0):
    """Nonzeros at uniformly random positions, so that all columns have the same distribution."""
    rng = np.random.default_rng(seed)
    X = sp.random(n, p, density=density, format=layout, random_state=rng)
    return X, _draw_linear_response(rng, X, rng.choice(p, support, replace=False), snr)


def make_one_hot(n, level_count, *, factor_count=20, seed=0):
    """Indicators of factors whose levels follow a power law, and a response with heavy-tailed noise."""
    rng, frequencies = np.random.default_rng(seed), 1 / np.arange(1, level_count + 1)
    levels = rng.choice(level_count, (n, factor_count), p=frequencies / frequencies.sum())
    columns, indptr = levels + level_count * np.arange(factor_count), factor_count * np.arange(n + 1)
    X = sp.csr_array((np.ones(columns.size), columns.ravel(), indptr), (n, factor_count * level_count))
    return X, X @ (rng.standard_normal(X.shape[1]) * (rng.random(X.shape[1]) < 0.1)) + rng.standard_t(3, n)


def get_data_path(name):
    return Path(os.environ.get(DATA_VARIABLE, "data")) / name


def load_table(name):
    """The complete rows of a CSV file: its numeric columns by name, and the labels in its last column."""
    with get_data_path(name).open(encoding="utf-8") as file:
        header, *rows = (row for row in csv.reader(file) if all(row))
    entries = np.array(rows)
    return dict(zip(header[:-1], entries[:, :-1].astype(float).T, strict=True)), entries[:, -1]


def load_dataset(name):
    """A public data set from the directory in PROXKIT_DATA."""
    path = get_data_path(name)
    if name.endswith(".csv"):
        columns, labels = load_table(name)
        return np.column_stack([*columns.values()]), labels
    if name.endswith(".npz"):
        with np.load(path) as archive:
            return archive["X"].astype(float), archive["y"].astype(float)
    X, y = load_svmlight_file(str(path))
    return sp.csr_matrix((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape), y


CLASSIFICATION_SETS = {
    file.partition(".")[0]: functools.partial(load_dataset, file)
    for file in ("golub.npz", "arcene.npz", "a9a.svm.gz", "spambase.csv", "imdb_5000.svm.gz")
}


def load_housing(*targets):
    """The California housing data, with the columns `targets` as the response, or by default `ocean_proximity`."""
    columns, labels = load_table("california_housing.csv")
    if not targets:
        is_kept = labels != "ISLAND"  # Five rows.
        return np.column_stack([*columns.values()])[is_kept], np.unique(labels[is_kept], return_inverse=True)[1]
    y = np.column_stack([columns.pop(name) for name in targets])
    return np.column_stack([*columns.values()]), y[:, 0] if len(targets) == 1 else y / y.std(axis=0)


LABELED_SETS = {**CLASSIFICATION_SETS, "california_housing": functools.partial(load_housing, "median_house_value")}


def binarize_labels(X, y):
    """Labels 0 and 1: the classes of a binary ``y``, or else whether ``y`` exceeds its median."""
    values, codes = np.unique(y, return_inverse=True)
    return X, codes if len(values) == 2 else (y > np.median(y)).astype(int)


def draw_response(model, X, *, outputs=4, support=20, seed=0):
    """Counts, classes or multiple targets, drawn from a linear model on some of the densest columns of ``X``."""
    rng = np.random.default_rng(seed)
    nonzero_counts = np.ravel((X != 0).sum(axis=0))
    columns = X[
        :,
        rng.choice(
            np.flatnonzero(nonzero_counts >= np.sort(nonzero_counts)[-min(500, len(nonzero_counts))]), support, False
        ),
    ]
    columns = columns.toarray() if sp.issparse(columns) else columns
    signal = (columns - columns.mean(axis=0)) / columns.std(axis=0) @ rng.standard_normal((support, outputs))
    signal /= signal.std(axis=0)
    if model == "poisson":
        return X, rng.poisson(np.exp(1 + 0.5 * signal[:, 0].clip(-4, 4))).astype(float)
    if model == "multinomial":
        return X, (2 * signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    return X, signal + 0.5 * rng.standard_normal(signal.shape)


def make_grouped(n, p, *, size, support=10, **options):
    """Dense columns, with a support of `support` groups of `size` adjacent columns."""
    X, rng = make_dense(n, p, support=support, **options)[0], np.random.default_rng(options.get("seed", 0))
    starts = size * rng.choice(p // size, support, replace=False)
    return X, _draw_linear_response(rng, X, (starts[:, None] + np.arange(size)).ravel(), 5.0)


def make_heavy_tailed(n, p, *, seed=0, **options):
    """Dense columns, and noise from Student's t with three degrees of freedom."""
    X, y = make_dense(n, p, seed=seed, snr=20, **options)
    return X, y + 0.3 * y.std() * np.random.default_rng(seed + 1).standard_t(3, n)
