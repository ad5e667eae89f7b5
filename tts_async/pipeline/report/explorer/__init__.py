"""Builds the JSON documents that the scripts in `static/` display.

`problems.py` builds the problem table, `trajectories.py` the trajectories of one problem, and `steps.py` the
texts of answers and calls, which `markup.py` and `programs.py` render. The viewer serves these documents on
request, and `packing.py` embeds a sample of them in report.html.
"""
