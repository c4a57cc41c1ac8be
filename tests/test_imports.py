"""import-linter checks the layers. This checks the files within them."""

import graphlib
from pathlib import Path

import grimp

from tests.conftest import QUICK


def test_no_files_import_each_other_even_for_types():
    graph = grimp.build_graph("composer_lossguard", cache_dir=None)
    modules = graph.modules - {"composer_lossguard"}  # it only re-exports
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_the_quick_tests_cover_every_folder():
    folders = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    assert folders == {prefix.partition("/")[0] for prefix in QUICK if "/" in prefix}
