import re
from pathlib import Path

import lazybwd

PACKAGE = Path(lazybwd.__file__).parent
SEAMS = [path for path in (PACKAGE / "_torch").glob("*.py") if path.stem != "__init__"]


def test_only_one_package_names_a_private_part_of_pytorch():
    others = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"]
    assert [path.name for path in others if re.search(r"\b(torch|aten)(\.\w+)*\._", path.read_text())] == []


def test_each_module_there_is_listed_and_lists_what_it_uses():
    index = (PACKAGE / "_torch" / "__init__.py").read_text()
    assert [path.stem for path in SEAMS if f"`{path.stem}`" not in index or "Private API" not in path.read_text()] == []
