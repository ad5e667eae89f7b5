"""The report stage: turns the analysis tables into an HTML page, exported files and a terminal summary.

- `writer.py` writes the files, and `page.py` renders the page from `templates/` and `static/`.
- `overview.py` and `findings.py` write the summary screen, and `summary.py` writes the terminal's.
- `contents.py` lists the tables (`tables/`) and figures (`figures/`). Register a new one there.
- `explorer/` builds the JSON documents behind the screens of problems and answers.

`tts_async.viewer` serves the same page from a run directory.
"""
