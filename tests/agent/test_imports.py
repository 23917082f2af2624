"""The probe runs in the job's environment, where nothing but Python itself can be counted on."""

import sys

import grimp


def test_the_probe_imports_only_the_standard_library():
    graph = grimp.build_graph("stallwatch", include_external_packages=True, cache_dir=None)
    packages = {module.partition(".")[0] for module in graph.modules}
    assert "sys" in packages
    assert packages - sys.stdlib_module_names == {"stallwatch"}
