"""What the hook tells the user."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field

from bucketline import _text

Row = tuple[str, str]


@dataclass(frozen=True)
class GroupReport:
    parameters: tuple[str, ...]
    bytes: int  # before compression
    lane: int
    algorithm: str


@dataclass(frozen=True)
class Report:
    """One rank's view of training. A figure that is not known yet is None."""

    steps: int = 0
    plan: str | None = None
    groups: tuple[GroupReport, ...] = ()
    predicted_step_ms: float | None = None
    measured_step_ms: float | None = None
    exposed_ms: float | None = None
    collectives_per_step: int = 0
    bytes_per_step: int = 0
    wire_bytes_per_step: int | None = None
    bottleneck: str | None = None
    step_ms_with: Mapping[str, float] = field(default_factory=dict)
    slow_ranks: tuple[int, ...] = ()
    # The printed rows. They are not a field, so that `dataclasses.asdict` leaves them out.
    _rows: InitVar[Sequence[Row]] = ()

    def __post_init__(self, _rows: Sequence[Row]) -> None:
        vars(self)["_rows"] = _rows

    def __str__(self) -> str:
        title = f"Bucketline after {_text.count(self.steps, 'step')}"
        if self.plan is None:
            return f"{title}: still profiling, so no plan yet"
        return "\n".join([title, *(f"  {label:<12}{text}" for label, text in vars(self)["_rows"])])


class IdleReport(Report):
    def __str__(self) -> str:
        return "Bucketline is idle: one process without DDP has nothing to send"
