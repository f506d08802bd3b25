"""What a check leaves in the stored report, so that a later check of the same file can tell what has changed."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Evidence:
    """Plain data that the worker gathers. It holds no sample and no code.

    Attributes:
        test_vector: As `vector.format.to_plain` makes it. Only a file that passed has one.
        vector_seconds: How long the test vector took to make.
        model_class: The class that plain loading builds the model with. Empty if the run had a `load_fn`.
        data: A summary of the first validation samples, as `data_summary.summarize` makes it.
        live_outputs: The size and the norm of each output of the live model's first step.
        rounding: The relative rounding error of the live model's precision.
        held: What an earlier test vector said of the reloaded model: "pass", "fail", or "" for no answer.
    """

    test_vector: dict[str, Any] | None = None
    vector_seconds: float = 0.0
    model_class: str = ""
    data: dict[str, Any] | None = None
    live_outputs: list[list[float]] | None = None
    rounding: float = 0.0
    held: str = ""

    def to_plain(self) -> dict[str, Any]:
        """Without the fields that are empty."""
        return {name: value for name, value in vars(self).items() if value}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Evidence":
        """Unknown keys are ignored."""
        return cls(**{field.name: plain[field.name] for field in dataclasses.fields(cls) if field.name in plain})
