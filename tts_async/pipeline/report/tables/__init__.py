"""The report's tables. `cells.py` defines their structure, and `export.py` writes them as CSV and LaTeX."""
