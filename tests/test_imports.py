"""import-linter keeps the packages in order. This goes down to single modules."""

import graphlib

import grimp


def test_no_module_imports_itself_by_way_of_others_even_for_type_checking():
    graph = grimp.build_graph("btprep", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100
