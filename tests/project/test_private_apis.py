"""Private PyTorch APIs and version checks stay in `lazybwd/_torch/`."""

import ast
import re

import pytest
from sources import PATHS, TREES, imported_names, is_within

PRIVATE_ATTRIBUTE = re.compile(r"_(?!_|replace$)\w+|__(tensor|torch|coerce)_\w+|__version__")
"""`_replace` is a named tuple's."""
PRIVATE_PATH = re.compile(r"(torch|functorch|triton)(\.\w+)*\.(_|experimental\b|version\b|torch_version\b)")
UNDOCUMENTED = {"to_save", "maybe_clear_saved_tensors", "saved_for_forward", "non_differentiable", "output_nr"}


def private_uses(tree):
    found = [name for name in imported_names(tree) if PRIVATE_PATH.match(name)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            text = ast.unparse(node)
            if PRIVATE_ATTRIBUTE.fullmatch(node.attr) or node.attr in UNDOCUMENTED or PRIVATE_PATH.match(text):
                found.append(text)
        elif isinstance(node, ast.Call):  # As in `getattr` and `import_module`.
            texts = [each.value for each in node.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            found += [text for text in texts if PRIVATE_ATTRIBUTE.fullmatch(text) or PRIVATE_PATH.match(text)]
    return set(found)


def test_only_one_package_names_a_private_part_of_pytorch():
    others = {module: private_uses(tree) for module, tree in TREES.items() if not is_within(module, "lazybwd._torch")}
    assert {module: found for module, found in others.items() if found} == {
        "lazybwd.forward.state": {"ctx.to_save"}  # The docstring of `_torch` gives the reason.
    }


@pytest.mark.parametrize(
    "code",
    [
        "tensor._version",
        "self.tensor._base",
        "torch._C.anything",
        "aten._unsafe_view.default",
        "from torch.autograd import _is_checkpoint_valid",
        "from torch import _C as c",
        "from torch._dynamo import reset",
        "import torch._inductor.config",
        "from torch.fx.experimental.proxy_tensor import make_fx",
        "def later():\n    import torch._dynamo",
        "getattr(tensor, '_backward_hooks')",
        "importlib.import_module('torch._guards')",
        "tensor.__tensor_flatten__()",
        "ctx.maybe_clear_saved_tensors()",
        "torch.__version__ > '2.12'",
    ],
)
def test_a_private_use_is_seen(code):
    assert private_uses(ast.parse(code))


def test_each_module_in_that_package_lists_what_it_uses():
    modules = [name for name, path in PATHS.items() if is_within(name, "lazybwd._torch") and path.stem != "__init__"]
    assert modules
    assert [name for name in modules if "Private API" not in ast.get_docstring(TREES[name])] == []
