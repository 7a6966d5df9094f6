"""``proxkit warmup`` fills the kernel cache, without the dependencies of the other commands."""

import pytest

from proxkit.cli.commands import warmup
from proxkit.cli.main import run_cli
from tests.core.test_processes import run_python


def test_warmup_runs_each_workload_and_prints_each_title_once(monkeypatch, capsys):
    calls, workloads = [], list(warmup.generate_workloads())
    replacements = [(title, lambda title=title: calls.append(title)) for title, _ in workloads]
    monkeypatch.setattr(warmup, "generate_workloads", lambda: replacements)
    assert run_cli(["warmup"]) == 0
    assert calls == [title for title, _ in workloads]
    assert capsys.readouterr().err.splitlines()[:-1] == [f"Compiling: {title}" for title in dict.fromkeys(calls)]


def test_warmup_needs_no_extra(tmp_path):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["click", "polars", "pyarrow", "matplotlib", "msgspec"]))
        from proxkit.__main__ import main
        from proxkit.cli.commands import warmup
        _, first_fit = next(warmup.generate_workloads())
        warmup.generate_workloads = lambda: [("lasso", lambda: print(first_fit.args[0]))]
        sys.argv = ["proxkit", "warmup"]
        main()
    """
    assert run_python(code, tmp_path) == "Lasso()"


@pytest.mark.slow
def test_fits_compile_nothing_after_warmup(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    run_python("import sys; from proxkit.__main__ import main; sys.argv[1:] = ['warmup']; main()", tmp_path, **cache)
    code = """
        import numpy as np, scipy.sparse as sp, proxkit as pk
        from numba.core import event
        X = np.random.default_rng(1).standard_normal((300, 40))
        with event.install_recorder("numba:compile") as recorder:
            for matrix in (X, sp.csc_array(X * (X > 1))):
                for model in (pk.Lasso(), pk.LogisticLasso(), pk.PoissonLasso(), pk.GroupLasso(5), pk.LinearSVC()):
                    pk.PathCV(model).fit(matrix, 1.0 * (X[:, 0] + X[:, 1] * X[:, 2] > 0))
        print(sorted({entry.data["dispatcher"].__name__ for _, entry in recorder.buffer}))
    """
    assert run_python(code, tmp_path, **cache) == "[]"
