"""A real model server on this machine's CPU, for endpoints with `serve = "local"`."""
