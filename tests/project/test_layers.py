"""A layer imports only those below it, and an object is changed only by its own methods."""

import ast
import graphlib
import re

import pytest
from sources import PATHS, ROOT, TREES, imported_names, is_within

TABLE = (ROOT / "docs" / "contributing.md").read_text().split("## The layers")[1].split("\n## ")[0]
LAYERS = [
    [f"lazybwd.{name.removesuffix('.py').strip('/').replace('/', '.')}" for name in re.findall(r"`(.+?)`", row)]
    for row in re.findall(r"^\| (`.+?`) \|", TABLE, re.MULTILINE)
]
"""From the top down, as the manual's table has them."""


def depth(module):
    name = "lazybwd.__init__" if module == "lazybwd" else module
    return next((i for i, layer in enumerate(LAYERS) if any(is_within(name, each) for each in layer)), None)


def imports_of(tree):
    """The modules of ours that it imports."""
    names = list(imported_names(tree))
    assert not any(name.startswith(".") for name in names), "a relative import"
    return {name if name in TREES else name.rpartition(".")[0] for name in names if is_within(name, "lazybwd")}


def upward(module, tree):
    return sorted(each for each in imports_of(tree) if depth(each) < depth(module))


# A child process runs `sitecustomize` as a script, outside the package, and `_torch` itself holds only a docstring.
MODULES = {name: tree for name, tree in TREES.items() if "._startup." not in name and name != "lazybwd._torch"}


def test_every_module_has_a_layer_and_every_layer_exists():
    assert [module for module in MODULES if depth(module) is None] == []
    assert [name for layer in LAYERS for name in layer if name.removesuffix(".__init__") not in TREES] == []


def test_no_module_imports_a_layer_above_its_own():
    assert {module: found for module, tree in MODULES.items() if (found := upward(module, tree))} == {}


@pytest.mark.parametrize(
    "code",
    [
        "import lazybwd.runtime.node",
        "from lazybwd.runtime import node",
        "from lazybwd import dispatch",
        "from lazybwd import stats",
        "if TYPE_CHECKING:\n    from lazybwd.runtime.region import Region",
        "def later():\n    from lazybwd.cache import VariantCache",
    ],
)
def test_an_upward_import_is_seen(code):
    assert upward("lazybwd.compiler.plan", ast.parse(code))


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
    """Assignments to an attribute of anything but `self`, or the `ctx` that autograd gives a Function."""
    return [
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        if ast.unparse(node.value) not in ("self", "ctx")
    ]


def test_no_object_is_changed_from_outside():
    """`_torch` and the passes are left out: their job is to change PyTorch's objects and FX graphs."""
    ours = {name: tree for name, tree in MODULES.items() if not name.startswith(("lazybwd._torch", "lazybwd.passes"))}
    assert {module: found for module, tree in ours.items() if (found := foreign_writes(tree))} == {
        "lazybwd.core.records": ["variant.calls"]  # A region's record owns those of its variants.
    }


@pytest.mark.parametrize("code", ["region.flag = True", "self._record.hits += 1", "a, plan.forward = b", "del x.y"])
def test_a_change_from_outside_is_seen(code):
    assert foreign_writes(ast.parse(code))
