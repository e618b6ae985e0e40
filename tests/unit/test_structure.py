"""Rules about the source that import-linter cannot state."""

import graphlib

import grimp


def test_no_modules_import_each_other():
    """Imports that are only for types, or inside a function, count too."""
    graph = grimp.build_graph("papayya", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # Its error names the cycle.
    assert order.index("papayya.errors") < order.index("papayya.client.client")
