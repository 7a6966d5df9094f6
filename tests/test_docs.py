"""The manual's examples run, and its generated parts and links are current."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from docs.generate import generate_sections, replace_section
from proxkit.cli.main import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)
    plt.close("all")
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("page", ["README.md", "docs/cli.md"])
def test_commands_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    commands = re.findall(
        r"^(?:\.venv/bin/)?proxkit ([a-z]+ \S+\.\w+ .*)", (ROOT / page).read_text("utf-8"), re.MULTILINE
    )
    for command in commands:
        arguments = [str(ROOT / token) if "/" in token else token for token in command.split()]
        assert run_cli(arguments) == 0, capsys.readouterr().err
    assert "district=harbour" in capsys.readouterr().out and (tmp_path / "report.html").exists()


def test_generated_sections_are_current():
    for page, name, text in generate_sections():
        assert page.read_text(encoding="utf-8") == replace_section(page, name, text), "run python -m docs.generate"


def test_demo_prints_model_and_saves_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo", str(tmp_path / "path.png")])
    runpy.run_path(str(ROOT / "examples/demo.py"))
    plt.close("all")
    assert re.search(r"bmi .*s5 .*Certified gap: \d\.\de-", capsys.readouterr().out, re.DOTALL)
    assert plt.imread(tmp_path / "path.png").std() > 0.05


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("teaching", r"optimum \[ 2\. +-0\.75\], objective 3\.3750"),
        ("step_rules", r"Polyak\(optimum=3\) +best error \d\.\de-(0[6-9]|1\d)|Polyak\(optimum=3\) +best error 0"),
        ("all_methods", r"admm +converged.*coordinate +converged"),
        ("mri", r"samples: error [12]\d\.\d%.primal-dual: error [0-3]\.\d%"),
        ("portfolio", r"[3-9] untraded, and the weights sum to 1\.000000000000"),
        ("genes", r"gene 10 .*gene 3000 .*gene 500 .*held-out samples: (9\d|100)%"),
        ("text", r"LinearSVC: (9\d|100).*LogisticLasso: [89]\d.*Top features for scipy.signal:.*filter"),
        ("signals", r"150.*210.*350.*380.*Knots at .(2\.[89]|3\.[012]) .*7\.[012]"),
        ("restoration", r"2\d\.\d before, 1\d\.\d after.*deblur.*inpaint: error 1\d\d\.\d before, [12]\d\.\d after"),
        ("matrices", r"Completion: error 0\.0[0-7].*PCA: error 0\.0[0-4]"),
        ("grouped", r"age +out.*bmi +in +selected by 100%"),
        ("learn_tv_weight", r"weight 0\.(1[6-9]|2[01]);.*gives 0\.(16|20).*0\.(19|2[01]) before, 0\.0\d after"),
        ("prune_network", r"accuracy 9[4-9]% with [23]\d of 64 pixels and [12]?\d of 64 units"),
        ("phase_retrieval", r"squares: stationary.*e(-01|\+00).*L1: stationary after \d iterations.*e-(09|1\d)"),
        ("plug_and_play", r"stationary.*Blurred: PSNR (1\d|2[01])\.\d dB.*Restored: PSNR (2[89]|3\d)"),
        ("quantiles", r"80% interval covers (7[5-9]|8[0-5])%"),
    ],
)
def test_example_output(name, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    plt.close("all")
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("name", "file_name", "expected"),
    [
        ("genes", "golub.npz", r"held-out samples: (89|9\d|100)%"),
        ("text", "sms_spam.csv", r"LinearSVC: 9[7-9].*spam:.* txt"),
    ],
)
def test_example_on_real_data(name, file_name, expected, real_data, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [name, str(real_data / file_name)])
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)
