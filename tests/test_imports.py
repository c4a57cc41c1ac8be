"""import-linter checks the layers. This checks the files within them."""

import graphlib

import grimp


def test_no_files_import_each_other_even_for_types():
    graph = grimp.build_graph("composer_lossguard", cache_dir=None)
    modules = graph.modules - {"composer_lossguard"}  # it only re-exports
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)
