"""From a report's findings to a model that the target gets right. docs/repair.md explains the method.

`loop` runs the rounds, `search` finds an edit for one finding, and `rules/` holds the equivalent forms.
"""
