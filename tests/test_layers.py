"""Packages import only lower layers, and slow libraries are imported only where they are used."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import mien

SOURCE_DIRECTORY = Path(mien.__file__).parent
# A package may import only from those before it.
LAYERS = [
    "core", "geometry", "media", "io", "models", "subspace", "face", "identity", "tracking",
    "events", "annotation", "statistics", "visualization", "storage", "evaluation", "study",
    "appearance", "pipeline", "learning", "web", "demo", "cli", "__main__",
]  # fmt: skip


@pytest.fixture(scope="module")
def import_graph():
    """Each module's imports from mien, including those in functions and under TYPE_CHECKING."""
    paths = {}
    for path in SOURCE_DIRECTORY.rglob("*.py"):
        parts = path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & paths.keys()
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                names = {f"{node.module}.{alias.name}" for alias in node.names}
                modules = {name if name in paths else node.module for name in names}
                graph[module] |= modules & paths.keys()
    return graph


def test_packages_import_only_lower_layers(import_graph):
    def get_layer(module):
        return LAYERS.index(module.split(".")[1]) if "." in module else len(LAYERS)

    violations = {
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports
        if get_layer(imported) > get_layer(module)
    }
    assert not violations


def test_modules_have_no_import_cycle(import_graph):
    assert len(list(TopologicalSorter(import_graph).static_order())) == len(import_graph)


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("import mien, mien.cli", {"numpy", "av", "cv2", "msgspec"}),
        ("import mien.appearance", {"pandas", "scipy", "matplotlib", "sklearn"}),
        (
            "import mien; mien.analyze(sys.argv[1]).save(sys.argv[2])",
            {"pandas", "scipy", "matplotlib", "sklearn", "PIL", "tifffile"},
        ),
    ],
)
def test_slow_libraries_are_not_imported(code, forbidden_modules, demo_clip, tmp_path):
    script = f"import sys; {code}; print(*sys.modules)"
    stdout = subprocess.check_output([sys.executable, "-c", script, demo_clip, tmp_path], text=True)
    assert not forbidden_modules & set(stdout.split())


def test_every_exported_name_resolves():
    assert all(getattr(mien, name) for name in mien.__all__)


def test_bundled_models_total_under_8_mb():
    assert (
        sum(file.stat().st_size for file in (SOURCE_DIRECTORY / "models").glob("*.*")) < 8_000_000
    )
