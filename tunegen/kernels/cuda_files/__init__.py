"""Families that are a plain `.cu` file, with a description in TOML."""
