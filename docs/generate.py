"""Generate the parts of the manual that derive from the code.

``python -m docs.generate`` updates the committed sections, each of which lies between two marker comments.
``conf.py`` calls `write_api_pages` in every build.
"""

import importlib
import inspect
import re
import shutil
from pathlib import Path

import numpy as np

import proxkit as pk
from proxkit.catalog.sum_rules import SUM_RULES
from proxkit.planning.rules import NONCONVEX_RULES, RULES

DOCS_DIRECTORY = Path(__file__).parent

# A value for each required parameter, so that a catalog function can be instantiated. Any other parameter gets 0.5.
SAMPLE_ARGUMENTS = {
    "A": np.eye(3), "Q": np.eye(3), "y": [1, 0, 1], "a": np.ones(3), "weights": np.ones(3), "groups": 3,
    "inner": pk.L2Ball(), "functions": [pk.SquaredL2()], "blocks": [3], "fun": np.sum, "grad": np.sign,
    "subgradient": np.sign, "k": 1, "r": 1, "prox": np.divide, "project": np.round,
}  # fmt: skip

# The modules of each catalog section. A function from any other module is listed under "Other functions".
CATALOG_SECTIONS = {
    "L1, ridge and bounds": ["elastic_net"],
    "Linear and quadratic": ["constant", "quadratic"],
    "Piecewise losses": ["piecewise", "hinge", "huber", "pinball"],
    "Entropies and likelihoods": ["entropic", "row_losses", "logistic", "multinomial", "poisson", "tweedie"],
    "Euclidean and group norms": ["group_norms"],
    "Maxima and order statistics": ["maxima"],
    "Total variation": ["total_variation"],
    "Simplices and balls": ["sets"],
    "Linear constraints": ["affine"],
    "Cones": ["cones"],
    "Spectral functions": ["spectral"],
    "Derived functions": ["derived", "sublevel"],
    "Non-convex functions": ["nonconvex"],
    "User-defined functions": ["custom"],
    "Other functions": [],
}

# The subpackages of each API topic. Abstract classes and exports of any other subpackage are extension API.
CATALOG_TOPIC, EXTENSION_TOPIC = "Catalog functions", "Extension API"
API_TOPICS = {
    "Linear models": ["estimators"],
    "Covariance models": ["covariance"],
    "Signals and images": ["imaging"],
    "Low-rank models": ["lowrank"],
    "Distributed fitting": ["distributed"],
    "PyTorch": ["torch"],
    "Minimization": ["planning"],
    "Solvers": ["solvers"],
    "Step size rules": [],
    "Function interface": ["functions"],
    CATALOG_TOPIC: [],
    "Linear operators": ["linops"],
    EXTENSION_TOPIC: [],
}
TOPIC_OVERRIDES = {
    "Function": "Function interface",
    "Traits": EXTENSION_TOPIC,
    **dict.fromkeys(["ConvergenceWarning", "History", "Result", "State"], "Minimization"),
}
USER_METHODS = (
    "fit", "fit_triples", "partial_fit", "path", "predict", "predict_proba", "predict_log_proba", "decision_function",
    "score", "summary", "transform", "fit_transform", "reconstruct", "plot", "plot_iterates", "table", "prox", "grad",
    "subgradient", "subdifferential", "conjugate", "smoothed", "shift", "compose", "contains", "project", "matvec",
    "rmatvec", "get_params", "set_params", "edges", "mahalanobis",
)  # fmt: skip


def format_table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def replace_section(page, name, text):
    """Return the content of ``page`` with ``text`` in the section marked ``name``."""
    pattern = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    content, count = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text(encoding="utf-8"))
    if count != 1:
        raise ValueError(f"{page} must have one section marked {name!r}, found {count}")
    return content


def write_section(page, name, text):
    page.write_text(replace_section(page, name, text), encoding="utf-8")


def get_public_objects():
    """Map each public name to its class or function. A module contributes its own, as in ``steps.Polyak``."""
    objects = {}
    for name in pk.__all__:
        export = getattr(pk, name)
        if not inspect.ismodule(export):
            objects[name] = export
            continue
        for member_name, member in vars(export).items():
            is_definition = inspect.isclass(member) or inspect.isfunction(member)
            if is_definition and member.__module__ == export.__name__ and not member_name.startswith("_"):
                objects[f"{name}.{member_name}"] = member
    layers = importlib.import_module("proxkit.torch")
    return objects | {f"torch.{name}": getattr(layers, name) for name in layers.__all__}


def is_catalog_function(export):
    return inspect.isclass(export) and issubclass(export, pk.Function) and not inspect.isabstract(export)


def get_user_methods(cls):
    """Return the names of the methods that a user of ``cls`` calls, as opposed to its extension hooks."""
    is_function = issubclass(cls, pk.Function)  # The ``project`` of a convex set is a hook.
    return [
        name for name in USER_METHODS if callable(getattr(cls, name, None)) and not (is_function and name == "project")
    ]


def _list_capabilities(cls):
    required = [p.name for p in inspect.signature(cls).parameters.values() if p.default is p.empty]
    f = cls(*(SAMPLE_ARGUMENTS.get(name, 0.5) for name in required))
    is_matrix = isinstance(f, pk.Spectral | pk.Hankel | pk.Rank)
    f, x = f.validate_input("x", np.eye(3) if is_matrix else np.ones((3, 2) if cls in (pk.Multinomial, pk.L21) else 3))
    has_gap = (
        f.traits.has_gap
        or (f.traits.is_smooth and f.convert_to_composition(x)[0].traits.has_gap)
        or isinstance(f, pk.Quadratic)
    )
    capabilities = {
        "grad": f.traits.is_smooth,
        "conjugate": f.traits.has_conjugate,
        "gap": has_gap,
        "complex": not f.domain.is_real,
    }
    return ", ".join(name for name, is_supported in capabilities.items() if is_supported)


def _build_catalog_row(name, cls):
    summary = re.split(r"\n\n\w[\w ]+\n-{3,}\n", inspect.getdoc(cls))[0]  # The text before the numpydoc sections.
    paragraphs = [" ".join(part.split()).replace("``", "`").replace("|", r"\|") for part in summary.split("\n\n")]
    formula, _, prox = " ".join(paragraphs).partition(" Prox: ")
    parameters = inspect.signature(cls).parameters.values()
    arguments = ", ".join(p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters)
    return [f"`{name}({arguments})`", formula, _list_capabilities(cls), prox]


def format_catalog():
    titles = {module: title for title, modules in CATALOG_SECTIONS.items() for module in modules}
    rows = {title: [] for title in CATALOG_SECTIONS}
    for name, cls in get_public_objects().items():
        if is_catalog_function(cls):
            module = cls.__module__.rpartition(".")[2]
            rows[titles.get(module, "Other functions")].append(_build_catalog_row(name, cls))
    header = ["Function", "Formula", "Supports", "Prox"]
    return "\n\n".join(f"## {title}\n\n{format_table(header, table)}" for title, table in rows.items() if table)


def _get_topic(name, export):
    if name in TOPIC_OVERRIDES:
        return TOPIC_OVERRIDES[name]
    if inspect.isabstract(export):
        return EXTENSION_TOPIC
    if is_catalog_function(export):
        return CATALOG_TOPIC
    if name.startswith("steps."):
        return "Step size rules"
    subpackage = export.__module__.split(".")[1]
    return next((topic for topic, subpackages in API_TOPICS.items() if subpackage in subpackages), EXTENSION_TOPIC)


def _format_autosummary(names):
    return ".. autosummary::\n   :signatures: none\n\n" + "".join(f"   {name}\n" for name in names)


def format_api_index():
    names = {topic: [] for topic in API_TOPICS}
    for name, export in get_public_objects().items():
        names[_get_topic(name, export)].append(name)
    return "\n\n".join(f"## {topic}\n\n```{{eval-rst}}\n{_format_autosummary(names[topic])}```" for topic in names)


def _get_extension_hooks(cls):
    """Return the names of the abstract members of ``cls``, and of the documented ones that it defines."""
    documented = {
        name
        for name, member in vars(cls).items()
        if (inspect.isroutine(member) or isinstance(member, property)) and inspect.getdoc(getattr(cls, name))
    }
    return sorted(name for name in {*documented, *getattr(cls, "__abstractmethods__", ())} if not name.startswith("_"))


def _format_api_page(name, export):
    # The pages are in no toctree: a sidebar with an entry per page makes the build time quadratic in their number.
    topic = _get_topic(name, export)
    page = f":orphan:\n\n{name}\n{'=' * len(name)}\n\n:doc:`../api` / {topic}\n\n.. currentmodule:: proxkit\n\n"
    if not inspect.isclass(export):
        return f"{page}.. autofunction:: proxkit::{name}\n"
    page += f".. autoclass:: proxkit::{name}\n"
    members = get_user_methods(export)
    if topic == CATALOG_TOPIC:
        return f"{page}\n.. rubric:: Methods\n\n" + _format_autosummary(f"~Function.{member}" for member in members)
    if topic == EXTENSION_TOPIC:
        members = _get_extension_hooks(export)
    elif export is pk.Function:
        members += [hook for hook in _get_extension_hooks(export) if hook not in members]
    return f"{page}   :members: {', '.join(members)}\n   :undoc-members:\n" if members else page


def write_api_pages(output_directory):
    """Replace the content of ``output_directory`` with one reStructuredText page per public class and function."""
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    for name, export in get_public_objects().items():
        # The prefix separates ADMM from admm on case-insensitive file systems.
        prefix = "class" if inspect.isclass(export) else "function"
        (output_directory / f"{prefix}-{name}.rst").write_text(_format_api_page(name, export), encoding="utf-8")


def generate_sections():
    """Yield the page, marker name and text of each committed section."""
    rules = RULES + NONCONVEX_RULES
    rule_rows = [[rule.structure, f"`{rule.solver.name}`", rule.reason, rule.solver.rate] for rule in rules]
    yield DOCS_DIRECTORY / "api.md", "api", format_api_index()
    yield DOCS_DIRECTORY / "catalog.md", "catalog", format_catalog()
    yield DOCS_DIRECTORY / "functions.md", "sums", "\n".join(f"- {rule.description}" for rule in SUM_RULES)
    yield DOCS_DIRECTORY / "minimize.md", "rules", format_table(["Structure", "Method", "Reason", "Rate"], rule_rows)


if __name__ == "__main__":
    for section in generate_sections():
        write_section(*section)
