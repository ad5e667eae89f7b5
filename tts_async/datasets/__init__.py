"""Load problems from users' files and from the built-in benchmarks.

`loader` is the entry point. For a user's file, `file_readers` parses the rows, `columns` and `layout` decide
which column holds which field, and `problem_file` turns the rows into `Problem` objects.

To add a built-in benchmark, add a reader to `builtin.BUILTINS` and a default grader to `config.benchmark`.
"""
