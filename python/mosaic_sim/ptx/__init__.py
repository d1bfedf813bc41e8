"""The language: its types, its syntax and its parser."""
