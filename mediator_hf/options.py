"""Define a merge's options as one validated model behind recipe files, flags and Python."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
)

from mediator_hf.notes import first_lines, one_line
from mediator_hf.pool_folders import PoolFolders
from mediator_hf.prompts import Example, load_prompts
from mediator_hf.prompts.source import PromptLayout, PromptSource
from mediator_hf.recipe_file import read_recipe
from mediator_hf.recipe_table import READ_BY, RECIPES
from mediator_hf.runtime.wording import BASE_NAME, LISTED_NAMES, some
from mediator_hf.validation import Location, choice, user_path, validated

CENTRE_ROUTER = "centre"
# `published` looks for the encoder's Hub id under this key. No expert can have this name.
ENCODER_KEY = "(encoder)"
# The Hub allows 10,000 files in a folder, and an expert may bring a licence beside its deltas.
MAX_EXPERTS = 4096
# With more experts than this, the default budget leaves out what grows with each adapter.
FEW_EXPERTS = 16
DEFAULT_BUDGET = 0.15
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
# An expert is calibrated on this many tokens, if neither the options nor the recipe choose.
USUAL_TOKENS = 3072
CENTRES = ("auto", "median", "mean", "base")
# An expert may lose these in a merge. Each is refused unless `accept_loss` names it.
Loss = Literal[
    "tokenizer",
    "chat_template",
    "generation_settings",
    "tower",
    "adapter",
    "own_code",
    "self_check",
]

# `load_options` lists the contents of these under `experts`, `prompts` and `describe`.
FOLDER_OPTIONS = ("experts_from", "prompts_from")
# `add` and `refit` take these options of a merge.
ADD_OPTIONS = (
    "adapter_base",
    *PromptLayout.model_fields,
    "calibration_tokens",
    "max_prompts",
    "seed",
    "device",
    "allow_distant",
    "accept_loss",
    "trust_remote_code",
)
REFIT_OPTIONS = (
    "router",
    *PromptLayout.model_fields,
    "max_prompts",
    "seed",
    "device",
    "trust_remote_code",
)


def check_name(name: str) -> str:
    """Refuse an expert's name that is unsafe in a file name or in a card's metadata."""
    if not NAME.fullmatch(name):
        raise ValueError(
            "a name has 1 to 64 ASCII letters, digits, _ or -, and starts with a letter or digit"
        )
    if name.lower() == BASE_NAME:
        raise ValueError(f"the name '{BASE_NAME}' is reserved for the base model")
    return name


def _topic_name(name: str) -> str:
    return name if name == BASE_NAME else check_name(name)


def _unknown(strangers: list[str], names: Iterable[str]) -> str:
    return "; ".join(
        first_lines([choice(name, names) for name in strangers[:4]] + strangers[4:], 3)
    )


def _device_name(device: object) -> str:
    if not re.fullmatch(r"[a-z]+(:\d+)?", str(device)):
        raise ValueError(f"{device!r} is not a device such as auto, cpu, cuda, cuda:1 or mps")
    return str(device)


def _known_recipe(name: str) -> str:
    if name not in RECIPES:
        raise ValueError(choice(name, RECIPES))
    return name


def _description(text: str) -> str:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("it is not valid UTF-8")
    if not one_line(text):
        raise ValueError("it is empty; say in a few words what the expert is asked")
    return one_line(text)


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name)


def _spelt_out(layers: object) -> object:
    """Expand ranges of layers: `0-2, 5`, as text or as a list's items, becomes 0, 1, 2 and 5."""
    if isinstance(layers, str):
        layers = re.findall(r"[^\s,]+", layers)
    if not isinstance(layers, list | tuple):
        return layers
    items: list[object] = []
    for item in layers:
        span = re.fullmatch(r"(\d{1,4})-(\d{1,4})", str(item))
        if span and int(span[1]) > int(span[2]):
            raise ValueError(f"the range {item} runs backwards")
        items += range(int(span[1]), int(span[2]) + 1) if span else [item]
        if len(items) > 10_000:
            raise ValueError("it lists more than 10,000 layers")
    return items


def _loss_names(losses: object) -> object:
    """Return the names in a text, or in a list of texts, that separates them by commas."""
    if not isinstance(losses, str | list | tuple | set):
        return losses
    texts = [losses] if isinstance(losses, str) else losses
    names = {name.replace("-", "_") for text in texts for name in re.findall(r"[^\s,]+", str(text))}
    if unknown := sorted(names - {*get_args(Loss)}):
        raise ValueError(choice(unknown[0], get_args(Loss)))
    return sorted(names)


Description = Annotated[str, Field(max_length=400), AfterValidator(_description)]
RecipeName = Annotated[str, AfterValidator(_known_recipe)]
Name = Annotated[str, AfterValidator(check_name)]
TopicName = Annotated[str, AfterValidator(_topic_name)]
Device = Annotated[str, BeforeValidator(_device_name)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
Layers = Annotated[
    list[Annotated[int, Field(ge=0)]],
    BeforeValidator(_spelt_out),
    AfterValidator(lambda layers: sorted(set(layers))),
]


class MergeOptions(PromptLayout):
    """Everything that decides a merge. The layout fields are defaults for every prompts source."""

    # Fields are checked in order, and a check sees only the fields above it.
    recipe: RecipeName = Field("auto", description="the merging method")
    base: Location | None = Field(
        None, description="the base model; by default the one that the experts' metadata names"
    )
    experts_from: Location | None = Field(
        None, description="a folder in which each subfolder is an expert of that name"
    )
    prompts_from: Location | None = Field(
        None, description="a folder with a file of prompts for each expert, such as NAME.jsonl"
    )
    experts: dict[Name, Location] = Field(min_length=1, max_length=MAX_EXPERTS)
    adapter_base: dict[str, Location] = Field(
        default_factory=dict,
        description="the expert, or base, that an adapter was trained on; by default the one that "
        "its config names",
    )
    fallback: str | None = Field(
        None,
        description="who answers prompts unlike any expert's; by default the base, or in "
        "auto the experts if the base has no chat template",
    )
    describe: dict[str, Description] = Field(default_factory=dict)
    prompts: dict[str, PromptSource] = Field(default_factory=dict)
    tune: dict[TopicName, PromptSource] = Field(default_factory=dict)
    router: Location | None = Field(
        None,
        description="what the router reads with: centre, or a sentence encoder's folder or Hub id; "
        "by default the best that the budget allows",
    )
    budget: float = Field(
        DEFAULT_BUDGET,
        gt=0,
        le=MAX_EXPERTS,
        description="deltas plus router, as a share of one model's size; by default, with more "
        f"than {FEW_EXPERTS} experts, adapters are stored as they are and do not count",
    )
    fidelity: float | None = Field(
        None,
        lt=100,
        description="make the smallest merge that keeps this much of every expert, such as 99; a "
        "budget is then a ceiling",
    )
    top_k: int = Field(2, ge=1, le=MAX_EXPERTS + 1, description="experts blended for one prompt")
    temperature: float | None = Field(
        None, gt=0, description="softens the blend; by default the recipe chooses"
    )
    routed_layers: Layers | None = Field(
        None,
        description="layers to route, counted from 0, such as 0-2,5; by default chosen by conflict",
    )
    density: float | None = Field(None, gt=0, le=1, description="share of a delta's entries kept")
    centre: str = Field(
        "auto",
        description=f"the weights that all experts share: {', '.join(CENTRES)}, or an expert",
    )
    target: Literal["vllm", "llama.cpp"] | None = Field(
        None, description="plan only deltas that this engine runs exactly"
    )
    max_rank: int | None = Field(
        None,
        ge=1,
        description="with a target, the highest rank of a delta",
    )
    calibration_tokens: int | None = Field(
        None,
        ge=1,
        le=10_000_000,
        description="tokens of each expert's prompts to calibrate on; by default auto chooses for "
        f"each expert, and the others take {USUAL_TOKENS}",
    )
    max_prompts: int = Field(2000, ge=4, le=1_000_000, description="prompts sampled per expert")
    steps: int | None = Field(None, ge=0, description="training steps")
    scale: float | None = Field(None, gt=0, description="weight of the task vectors")
    rank: int | None = Field(None, ge=1, description="rank kept of each delta")
    seed: int = Field(0, ge=0, lt=2**32, description="seeds sampling and training")
    device: Device = Field(
        "auto", description="the torch device for the arithmetic; auto is the best that has room"
    )
    dtype: Dtype | None = Field(None, description="of the saved weights; by default the base's")
    chat_template_from: str | None = Field(
        None, description="the expert (or base) whose chat template is kept"
    )
    allow_distant: bool = Field(False, description="accept experts that lie far from the base")
    accept_loss: Annotated[list[Loss], BeforeValidator(_loss_names)] = Field(
        default_factory=list,
        description="merge although an expert will not answer as it does alone, for these causes",
    )
    trust_remote_code: bool = Field(False, description="run a tokenizer's own code")

    _recipe_file: str | None = None
    _notices: tuple[str, ...] = ()

    @field_validator(*READ_BY)
    @classmethod
    def _read_by_recipe(cls, value: object, info: ValidationInfo) -> object:
        recipe, readers = info.data.get("recipe"), READ_BY[str(info.field_name)]
        if value not in (None, {}) and recipe is not None and recipe not in readers:
            raise ValueError(f"recipe '{recipe}' would ignore it; it is for {', '.join(readers)}")
        return value

    @field_validator("experts")
    @classmethod
    def _distinct_names(cls, experts: dict[str, str]) -> dict[str, str]:
        seen: dict[str, str] = {}
        for name in experts:
            if (other := seen.setdefault(name.lower(), name)) != name:
                raise ValueError(f"'{other}' and '{name}' differ only in letter case")
        return experts

    @field_validator("fallback", "chat_template_from")
    @classmethod
    def _names_a_model(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name is not None and "experts" in info.data:
            names = [*info.data["experts"], BASE_NAME]
            if name not in names:
                raise ValueError(choice(name, names))
        return name

    @field_validator("centre")
    @classmethod
    def _known_centre(cls, centre: str, info: ValidationInfo) -> str:
        if centre not in (names := [*CENTRES, *info.data.get("experts", [centre])]):
            raise ValueError(choice(centre, names))
        return centre

    @field_validator("fidelity")
    @classmethod
    def _in_points(cls, fidelity: float | None) -> float | None:
        if fidelity is not None and not fidelity > 1:
            raise ValueError("it is in points, above 1 and below 100; for 99%, give 99")
        return fidelity

    @field_validator("max_rank")
    @classmethod
    def _for_a_target(cls, rank: int | None, info: ValidationInfo) -> int | None:
        if rank is not None and info.data.get("target", "") is None:
            raise ValueError("it needs a target")
        return rank

    @field_validator("describe", "adapter_base")
    @classmethod
    def _of_experts(cls, lines: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        experts = info.data.get("experts", lines)
        if strangers := [name for name in lines if name not in experts]:
            raise ValueError(_unknown(strangers, experts))
        return lines

    @field_validator("prompts")
    @classmethod
    def _for_all_or_none(
        cls, prompts: dict[str, PromptSource], info: ValidationInfo
    ) -> dict[str, PromptSource]:
        if not prompts or "experts" not in info.data:
            return prompts
        experts, by_topic = info.data["experts"], info.data.get("recipe") in READ_BY["describe"]
        names = experts | {BASE_NAME: None} if by_topic else experts
        if strangers := [name for name in prompts if name not in names]:
            raise ValueError(_unknown(strangers, names))
        optional = info.data.get("fallback")
        missing = [name for name in experts if name not in prompts and name != optional]
        # Where a description will do, an expert's card may still supply one.
        if missing and not by_topic:
            raise ValueError(
                f"none for {some(missing, LISTED_NAMES)}. Give prompts for every expert or for "
                "none; only the fallback may go without"
            )
        return {name: prompts[name] for name in names if name in prompts}

    def load_prompts(self) -> dict[str, list[Example]]:
        sources = {name: source.with_defaults(self) for name, source in self.prompts.items()}
        return load_prompts(sources, self.max_prompts, self.seed)

    @property
    def notices(self) -> tuple[str, ...]:
        """Lines on what was found in `experts_from` and `prompts_from`, and what was left out."""
        return self._notices

    @property
    def has_budget(self) -> bool:
        """The budget limits the size, unless it is only the default and a `fidelity` is given."""
        return self.fidelity is None or "budget" in self.model_fields_set

    @property
    def exempts_adapters(self) -> bool:
        """With many experts, adapters and the router's topics are outside the default budget."""
        is_default = self.fidelity is None and "budget" not in self.model_fields_set
        return is_default and len(self.experts) > FEW_EXPERTS

    @property
    def encoder(self) -> str | None:
        """The sentence encoder that `router` names, if it names one."""
        return None if self.router == CENTRE_ROUTER else self.router

    def inputs(self) -> list[str]:
        """Return the recipe file and every model and prompts location that the merge reads."""
        prompts = [source.source for source in (*self.prompts.values(), *self.tune.values())]
        places = (self._recipe_file, self.base, self.encoder, *self.experts.values(), *prompts)
        # `add` takes a folder for an adapter's parent, where a merge takes a name.
        places += tuple(place for place in self.adapter_base.values() if not NAME.fullmatch(place))
        return [place for place in places if place]

    def for_recipe(self, recipe: str) -> dict[str, Any]:
        """Return `merge`'s keyword arguments for another recipe, less those it would ignore."""
        given = self.model_dump(exclude_unset=True, exclude={*FOLDER_OPTIONS})
        kept = {key: value for key, value in given.items() if recipe in READ_BY.get(key, RECIPES)}
        if recipe not in READ_BY["describe"]:
            kept.get("prompts", {}).pop(BASE_NAME, None)
        return kept | {"recipe": recipe}

    def published(self, hub_ids: Mapping[str, str | None]) -> dict[str, Any]:
        """Return the recipe as a repository shows it, with placeholders for what is private."""
        shown = {
            "recipe": self.recipe,
            "base": hub_ids.get(BASE_NAME) or f"path/to/{BASE_NAME}",
            "experts": {name: hub_ids.get(name) or f"path/to/{name}" for name in self.experts},
        }
        if self.prompts:
            shown["prompts"] = {name: f"path/to/{name}.jsonl" for name in self.prompts}
        if self.encoder:
            shown["router"] = hub_ids.get(ENCODER_KEY) or "path/to/encoder"
        # The layout belongs with the prompts, and trust in code is for each reader to give.
        hidden = {*shown, *PromptLayout.model_fields, "prompts", "device", "trust_remote_code"}
        # Tuning adds the topics whose mixes it keeps.
        hidden |= {"tune", *FOLDER_OPTIONS}
        if not self.has_budget or self.exempts_adapters:
            hidden.add("budget")
        for key, value in self.model_dump(exclude=hidden, exclude_none=True).items():
            is_empty = value is False or value in ({}, [])
            if self.recipe in READ_BY.get(key, RECIPES) and not is_empty:
                shown[key] = value
        return shown


def load_options(recipe_file: str | Path | None = None, **overrides: Any) -> MergeOptions:
    """Return a recipe file's options, overridden by the keywords that are not None."""
    path = None if recipe_file is None else user_path(recipe_file)
    values = read_recipe(path) if path else {}
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(values.get(key), dict):
            values[key] |= value
        elif value is not None:
            values[key] = value
    folders = PoolFolders(values)
    folders.fill()
    options = validated(MergeOptions, values, str(path or ""), nested=PromptSource)
    options._recipe_file = str(path) if path else None
    options._notices = tuple(folders.notices)
    return options
