"""A run's tables and figures, and the files that they are exported as."""

from functools import cached_property

from tts_async.pipeline.report.caveats import describe_partial_run
from tts_async.pipeline.report.contents import CHART_BUILDERS, SECTIONS, TABLE_BUILDERS
from tts_async.pipeline.report.figures.layout import SeriesStyles
from tts_async.pipeline.report.figures.render import measure_chart, render_chart
from tts_async.pipeline.report.paper import PaperValues
from tts_async.pipeline.report.results import Results
from tts_async.pipeline.report.tables.export import export_csv, export_latex

MEDIA_TYPES = {"csv": "text/csv", "tex": "application/x-tex", "pdf": "application/pdf", "png": "image/png"}
# Every file that a report may export, relative to the run directory.
EXPORT_PATHS = [
    *(f"tables/{name}.{suffix}" for name in TABLE_BUILDERS for suffix in ("csv", "tex")),
    *(f"figures/{name}.{suffix}" for name in CHART_BUILDERS for suffix in ("pdf", "png")),
]


class ReportArtifacts:
    """The tables and figures for which `results` has data. A figure is rendered when it is first exported."""

    def __init__(self, results: Results) -> None:
        paper = PaperValues(results)
        styles = SeriesStyles(results)
        self.tables = {
            name: table for name, build in TABLE_BUILDERS.items() if (table := build(results, paper)).rows
        }
        self.charts = {
            name: chart for name, build in CHART_BUILDERS.items() if (chart := build(results, styles))
        }
        flags = {"simulated": results.simulated, "partial": describe_partial_run(results)}
        self._run_flags = [name for name, is_set in flags.items() if is_set]
        self._banner = f"{', '.join(self._run_flags)} run".upper() if self._run_flags else ""
        self._rendered_charts: dict[str, dict[str, bytes]] = {}

    @cached_property
    def sections(self) -> dict[str, list[str]]:
        """The names of the available tables and figures, by section. Empty sections are omitted."""
        available = self.tables.keys() | self.charts.keys()
        sections = {title: [name for name in names if name in available] for title, names in SECTIONS.items()}
        return {title: names for title, names in sections.items() if names}

    def measure_figure(self, name: str) -> tuple[int, int]:
        """Return the pixel size of the figure `name`, so that the page can reserve its space."""
        return measure_chart(self.charts[name], self._banner)

    def export_file(self, path: str) -> bytes | None:
        """Return the content of `path`, one of `EXPORT_PATHS`, or None if the run has no data for it."""
        name, _, suffix = path.partition("/")[2].partition(".")
        flags = self._run_flags
        if name in self.tables:
            table = self.tables[name]
            return export_csv(table, flags) if suffix == "csv" else export_latex(table, name, flags)
        if name in self.charts and name not in self._rendered_charts:
            self._rendered_charts[name] = render_chart(self.charts[name], self._banner)
        return self._rendered_charts.get(name, {}).get(suffix)
