"""The `report` stage, which rewrites the report when the run, its analysis or this package has changed."""

from anyio import to_thread

from tts_async.pipeline.report.writer import write_report
from tts_async.session.session import Session
from tts_async.session.stage import MissingOutput, compute_package_digest
from tts_async.store.run import compute_file_digest


class ReportStage:
    name = "report"
    tables = ()
    outputs = ("report.html", "tables/*.csv", "tables/*.tex", "figures/*.png", "figures/*.pdf")

    def compute_fingerprint(self, session: Session) -> object:
        analysis_paths = sorted(session.run.analysis_directory.glob("*.parquet"))
        return (
            compute_package_digest(__file__),
            session.run.compute_fingerprint(),
            [compute_file_digest(path) for path in analysis_paths],
        )

    async def run(self, session: Session) -> list[MissingOutput]:
        await to_thread.run_sync(write_report, session.run)
        return []
