"""Execution of untrusted Python code, confined by Linux's Landlock and seccomp.

`execution.py` is the interface. It sends each program to a supervisor process (`supervisor.py`), which forks
a child, confines it (`isolation.py`) and enforces its limits.
"""
