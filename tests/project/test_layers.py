"""A layer knows only those below it, only the report reads a record, and only an object's own methods change it."""

import ast
import dataclasses
import graphlib
import re

import pytest
from sources import PATHS, ROOT, TREES, imported_names, is_within

from lazybwd.core import records


def modules_in(cell):
    return [f"lazybwd.{name.removesuffix('.py').strip('/').replace('/', '.')}" for name in re.findall(r"`(.+?)`", cell)]


def table_under(heading):
    section = (ROOT / "docs" / "contributing.md").read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    return [row.split("|")[1:-1] for row in re.findall(r"^\|.*", section, re.MULTILINE)[2:]]


BUILDS_ON = {modules_in(row[0])[0]: modules_in(row[2]) for row in table_under("The features")}
LAYERS = [modules_in(row[0]) or list(BUILDS_ON) for row in table_under("The layers")]
"""From the top down, as the manual's table has them."""


def depth(module):
    name = "lazybwd.__init__" if module == "lazybwd" else module
    return next((i for i, layer in enumerate(LAYERS) if any(is_within(name, each) for each in layer)), None)


def feature_of(module):
    return next((feature for feature in BUILDS_ON if is_within(module, feature)), None)


def imports_of(tree):
    """The modules of ours that it imports."""
    names = list(imported_names(tree))
    assert not any(name.startswith(".") for name in names), "a relative import"
    return {name if name in TREES else name.rpartition(".")[0] for name in names if is_within(name, "lazybwd")}


def named_in_strings(tree):
    """The modules of ours that it names, as it might for `sys.modules`, `import_module` or a test of `__module__`."""
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    names = [name.split(".") for text in texts for name in re.findall(r"lazybwd(?:\.\w+)+", text)]
    prefixes = ([".".join(parts[:end]) for end in range(len(parts), 1, -1)] for parts in names)
    return {found for longest_first in prefixes if (found := next(filter(TREES.__contains__, longest_first), None))}


def forbidden(module, tree):
    """What it imports or names of a higher layer, or of a feature that its own does not build on."""

    def is_allowed(other):
        if (own := feature_of(module)) and feature_of(other):
            return feature_of(other) in (own, *BUILDS_ON[own])
        return depth(other) is not None and depth(other) >= depth(module)

    return sorted(other for other in imports_of(tree) | named_in_strings(tree) if not is_allowed(other))


# A child process runs `sitecustomize` as a script, outside the package, and `_torch` itself holds only a docstring.
MODULES = {name: tree for name, tree in TREES.items() if "._startup." not in name and name != "lazybwd._torch"}


def test_every_module_has_a_layer_and_every_layer_exists():
    assert [module for module in MODULES if depth(module) is None] == []
    assert [name for layer in LAYERS for name in layer if name.removesuffix(".__init__") not in TREES] == []


def test_no_module_knows_a_higher_layer_or_another_feature():
    assert {module: found for module, tree in MODULES.items() if (found := forbidden(module, tree))} == {}


def test_only_the_region_and_the_frontend_join_the_features_to_the_rest():
    users = {module for module, tree in MODULES.items() if any(map(feature_of, imports_of(tree)))}
    assert {module.split(".")[1] for module in users if not feature_of(module)} == {"region", "frontend"}


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("compiler.plan", "import lazybwd.region.node"),
        ("compiler.plan", "from lazybwd.stages import chain"),
        ("compiler.plan", "from lazybwd import dispatch"),
        ("compiler.plan", "from lazybwd import stats"),
        ("compiler.plan", "if TYPE_CHECKING:\n    from lazybwd.region.region import Region"),
        ("compiler.plan", "def later():\n    from lazybwd.cache import VariantCache"),
        ("report.explain", "sys.modules.get('lazybwd.backend')"),
        ("_torch.dynamo.settings", "function.__module__.startswith('lazybwd.logits.')"),
        ("_torch.dynamo.settings", "mock.patch(f'lazybwd.stages.chain.{name}')"),
        ("accumulation.rewrite", "from lazybwd.stages import chain"),
        ("logits.heads", "from lazybwd.replay import rerun"),
    ],
)
def test_a_forbidden_use_is_seen(module, code):
    assert forbidden(f"lazybwd.{module}", ast.parse(code))


RECORDS = (records.RegionRecord, records.PlanRecord, records.VariantRecord)
FIELDS = {field.name for record in RECORDS for field in dataclasses.fields(record)} - {"activity"}


def reads_of_records(tree):
    """Of a field, or of an activity's events. A record always goes by a name that ends in `record`."""
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    fields = [node for node in attributes if node.attr in FIELDS and ast.unparse(node.value).endswith("record")]
    events = [node for node in attributes if node.attr != "note" and ast.unparse(node.value).endswith(".activity")]
    totals = [name for name in imported_names(tree) if name.endswith(("records.stats", "records.all_records"))]
    return totals + [ast.unparse(node) for node in attributes if node in fields + events or node.attr == "all_records"]


def names_of_records(tree):
    """Of the parameters and fields that are annotated as one."""
    annotated = [node for node in ast.walk(tree) if isinstance(node, (ast.arg, ast.AnnAssign)) and node.annotation]
    found = [node for node in annotated if ast.unparse(node.annotation).endswith("Record")]
    return [node.arg if isinstance(node, ast.arg) else ast.unparse(node.target) for node in found]


def test_only_the_report_reads_a_record():
    readers = ("lazybwd.report", "lazybwd.core.records")
    others = {name: tree for name, tree in MODULES.items() if name != "lazybwd" and not name.startswith(readers)}
    assert {module: found for module, tree in others.items() if (found := reads_of_records(tree))} == {}
    assert [name for tree in others.values() for name in names_of_records(tree) if not name.endswith("record")] == []


@pytest.mark.parametrize(
    "code", ["dispatcher.record.saved_bytes", "if self._record.plans: pass", "record.activity.passes()"]
)
def test_a_read_of_a_record_is_seen(code):
    assert reads_of_records(ast.parse(code))


def test_there_is_no_circle_within_a_layer_either():
    graph = {module: imports_of(tree) for module, tree in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_only_the_frontend_imports_what_patches_torch_compile():
    patches = ("lazybwd._torch.patches", "lazybwd._torch.plain_keys")
    users = {module for module, tree in MODULES.items() if any(each.startswith(patches) for each in imports_of(tree))}
    assert {module for module in users if not module.startswith(patches)} == {"lazybwd.frontend.api"}


def test_a_folder_imports_nothing_by_itself():
    """So `import lazybwd` loads no torch, `enable()` no Dynamo, and the backend no private API before its check."""
    folders = [module for module, path in PATHS.items() if path.stem == "__init__" and module != "lazybwd"]
    assert folders
    assert [module for module in folders if list(imported_names(TREES[module]))] == []


def foreign_writes(tree):
    """Assignments to an attribute of anything but `self`, the `ctx` that autograd gives a Function, or an FX node."""
    return [
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        if ast.unparse(node.value) not in ("self", "ctx") and node.attr not in ("args", "meta", "target")
    ]


def test_no_object_is_changed_from_outside():
    """`_torch` is left out: its job is to change PyTorch's objects."""
    ours = {name: tree for name, tree in MODULES.items() if not is_within(name, "lazybwd._torch")}
    assert {module: found for module, tree in ours.items() if (found := foreign_writes(tree))} == {
        "lazybwd.core.records": ["plan.forwards", "variant.calls"]  # A region's record owns its plans' and variants'.
    }


@pytest.mark.parametrize("code", ["region.flag = True", "self._record.hits += 1", "a, plan.forward = b", "del x.y"])
def test_a_change_from_outside_is_seen(code):
    assert foreign_writes(ast.parse(code))
