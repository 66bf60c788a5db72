"""The config's sections. The docstring under each key is its entry in docs/config.md, which `make docs` writes."""
