import re
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "tts_async"
# A package may import only those after it.
LAYERS = """
    __init__ __main__ api cli viewer commands server pipeline session models simulator store graders datasets
    config methods plugins sandbox score messages utils errors
""".split()  # noqa: SIM905


def test_packages_import_only_lower_layers():
    upward_imports = set()
    for path in PACKAGE.rglob("*.py"):
        importer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for imported in re.findall(r"^ *from tts_async(?:\.| import )(\w+)", path.read_text(), re.MULTILINE):
            if LAYERS.index(imported) < LAYERS.index(importer):
                upward_imports.add((str(path.relative_to(PACKAGE)), imported))
    assert not upward_imports
