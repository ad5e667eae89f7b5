"""The `view` command's web server, which shows a run's report and never writes to the run directory.

`app.py` defines the routes, `watcher.py` tracks changes to the run, and `interim.py` analyses a live run.
"""
