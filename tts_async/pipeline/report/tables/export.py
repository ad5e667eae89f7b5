"""Exports tables as CSV and LaTeX. Names come from users, so both formats escape all text."""

import csv
import io
from collections.abc import Mapping, Sequence

from tts_async.pipeline.report.tables.cells import Cell, Table
from tts_async.utils.text import escape_unprintable

_ROWS_PER_PAGE = 40
_FLAG_SENTENCES = {"simulated": "The models are simulated.", "partial": "The results are partial."}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # A bracket or star at the start of a row would be parsed as an argument of the preceding \\.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "−": "$-$", "–": "--", "±": r"$\pm$", "×": r"$\times$"}
    | {"“": "``", "”": "''", "…": r"\dots{}"}
)


def export_csv(table: Table, run_flags: Sequence[str]) -> bytes:
    """Return `table` with unrounded values, and with shares from 0 to 1.

    Each interval bound and denominator gets a column, and so does each of `run_flags`, such as "simulated".
    """
    fields = dict.fromkeys(
        (column, suffix)
        for column in table.columns
        for row in table.rows
        for suffix in _get_csv_values(row.get(column))
    )
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow([*(f"{column}_{suffix}" if suffix else column for column, suffix in fields), *run_flags])
    for row in table.rows:
        values = [_get_csv_values(row.get(column)).get(suffix) for column, suffix in fields]
        writer.writerow([*map(_escape_formulas, values), *[True] * len(run_flags)])
    return buffer.getvalue().encode()


def export_latex(table: Table, name: str, run_flags: Sequence[str]) -> bytes:
    """Return `table` as LaTeX with the label `tab:{name}`. Its caption states each of `run_flags`.

    A float cannot span pages, so a long table is split into several.
    """
    columns = table.columns
    flag_sentences = [_FLAG_SENTENCES[flag] for flag in run_flags]
    alignment = "".join("r" if kind == "number" else "l" for kind in table.column_kinds.values())
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    lines += (f"% {escape_unprintable(note)}" for note in table.notes)
    for start in range(0, len(table.rows), _ROWS_PER_PAGE):
        description = ["Continued."] if start else [table.caption, *table.footnotes]
        caption = " ".join([f"{table.title}.", *description, *flag_sentences])
        # In the user's own paper, "the paper" would be read as that paper.
        caption = caption.replace("the paper's", "Rance et al.'s")
        label = "" if start else rf"\label{{tab:{name}}}"
        rows = table.rows[start : start + _ROWS_PER_PAGE]
        lines += [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_escape_latex(caption)}}}{label}",
            # Shrink the table only if it is wider than the line.
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            " & ".join(map(_escape_latex, columns.values())) + r" \\",
            r"\midrule",
            *(" & ".join(_format_latex_cell(row.get(column)) for column in columns) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "".join(f"{line}\n" for line in lines).encode()


def _get_csv_values(cell: Cell | None) -> Mapping[str, object]:
    return cell.csv_values if cell else {}


def _escape_formulas(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula.

    Each semicolon-separated part is checked, because some spreadsheets split cells at semicolons.
    """
    if not isinstance(value, str):
        return value
    parts = escape_unprintable(value).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(tuple("=+-@")) else part for part in parts)


def _escape_latex(text: str) -> str:
    return escape_unprintable(text).translate(_LATEX_ESCAPES)


def _format_latex_cell(cell: Cell | None) -> str:
    """Return the text of `cell`, in bold if it is significant, followed by its details in small type."""
    if cell is None:
        return "--"
    text = _escape_latex(cell.text)
    if cell.is_significant:
        text = rf"\textbf{{{text}}}"
    paper_text = cell.paper_text and f"paper {cell.paper_text}"
    details = "; ".join(filter(None, [cell.interval, cell.sample_size, cell.missing_data_range, paper_text]))
    return rf"{text} {{\scriptsize({_escape_latex(details)})}}" if details else text
