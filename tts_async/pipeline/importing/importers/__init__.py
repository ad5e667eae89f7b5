"""One adapter for each supported tool. To add a tool, implement `importer.Importer` and list it here."""

from tts_async.pipeline.importing.importers.importer import Importer
from tts_async.pipeline.importing.importers.inspect_ai import InspectImporter
from tts_async.pipeline.importing.importers.lm_eval import LmEvalImporter
from tts_async.pipeline.importing.importers.openevolve import OpenEvolveImporter
from tts_async.pipeline.importing.importers.shinka_evolve import ShinkaEvolveImporter

TOOL_IMPORTERS: tuple[Importer, ...] = (
    InspectImporter(),
    LmEvalImporter(),
    OpenEvolveImporter(),
    ShinkaEvolveImporter(),
)
