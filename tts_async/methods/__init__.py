"""Test-time scaling methods, and the policies that mix models within them.

To add a built-in method, subclass `method.Method` and list it in `registry.BUILTIN_METHODS`.
"""
