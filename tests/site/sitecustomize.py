"""Runs first in each interpreter that the tests start, the worker's server among them.

Torchmetrics imports transformers if that is installed, which takes a third of an interpreter's start. It is installed
only for the tests of peft, and no test uses a metric that needs it. So torchmetrics is told that it is absent.
"""

from lightning_utilities.core.imports import RequirementCache

_is_met = RequirementCache.__bool__


def _is_met_without_transformers(cache):
    return not str(cache.requirement).startswith("transformers") and _is_met(cache)


RequirementCache.__bool__ = _is_met_without_transformers
