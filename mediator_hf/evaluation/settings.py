"""Validate the options of an evaluation, whether they come from flags or from Python."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from mediator_hf.options import Dtype, Name
from mediator_hf.prompts.source import PromptSource
from mediator_hf.validation import Location, choice, validated

Metric = Literal["fidelity", "loss", "accuracy", "exact_match", "pass@1"]
METRICS: tuple[Metric, ...] = get_args(Metric)

Count = Annotated[int, Field(ge=1)]


class Settings(BaseModel):
    """These are the options. `limit` and `route` are one value for all tasks, or one by task."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tasks: dict[Name, PromptSource] = Field(min_length=1)
    experts: dict[Name, Location] = {}
    base: Location | None = None
    adapter_base: dict[Name, str] = {}
    run_code: bool = False
    metrics: list[Metric] | None = Field(None, min_length=1)
    limit: Count | dict[str, Count] | None = None
    route: str | dict[str, str] | None = None
    seed: int = Field(0, ge=0, lt=2**32)
    response_tokens: Count | None = None
    max_new_tokens: Count = 256
    batch_size: Count = 8
    cache: Location | None = None
    device: str = Field("cpu", pattern=r"^[a-z]+(:\d+)?$")
    dtype: Dtype = "float32"
    trust_remote_code: bool = False

    @field_validator("experts", "limit", "route")
    @classmethod
    def _keyed_by_task(cls, value: object, info: ValidationInfo) -> object:
        tasks = info.data.get("tasks")
        for name in value if tasks and isinstance(value, dict) else ():
            if name not in (tasks or ()):
                raise ValueError(f"each is named after its task; {choice(name, tasks or ())}")
        return value

    @field_validator("metrics")
    @classmethod
    def _possible(cls, metrics: list[Metric] | None, info: ValidationInfo) -> list[Metric] | None:
        if metrics and "pass@1" in metrics and not info.data.get("run_code"):
            raise ValueError("pass@1 runs the code that the model writes; allow it with --run-code")
        if metrics and "fidelity" in metrics and info.data.get("experts") == {}:
            raise ValueError("fidelity needs the task's expert; give it with --expert TASK=MODEL")
        return metrics

    def wants(self, metric: Metric) -> bool:
        if self.metrics is None:
            return self.run_code or metric != "pass@1"
        return metric in self.metrics

    def limit_for(self, task: str) -> int | None:
        return self.limit.get(task) if isinstance(self.limit, dict) else self.limit

    def route_for(self, task: str) -> str | None:
        return self.route.get(task) if isinstance(self.route, dict) else self.route


def load_settings(**options: Any) -> Settings:
    """Return the validated options. None stands for "not given"."""
    given = {key: value for key, value in options.items() if value is not None}
    return validated(Settings, given, nested=PromptSource)
