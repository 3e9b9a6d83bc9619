"""The files that are read and written. docs/reference/formats.md describes them."""
