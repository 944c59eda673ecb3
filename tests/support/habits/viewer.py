"""Imports a library that draws from `random` as it loads."""

from rich.style import Style

BOLD = Style(bold=True)
