"""Choose what the default router reads with, and pack it to suit the budget."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from transformers import AutoConfig, AutoModel

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import Source, cached, locate
from mediator_hf.checkpoints.tokenizers.files import load_tokenizer
from mediator_hf.compression.encoders.encoder import module_bytes
from mediator_hf.notes import Note
from mediator_hf.options import CENTRE_ROUTER
from mediator_hf.progress import no_library_bars
from mediator_hf.repository.report.licences import encoder_notice
from mediator_hf.repository.report.router_report import EncoderReport
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.files import LICENCE_FILES
from mediator_hf.runtime.sentence_encoder import MAX_TOKENS, SentenceEncoder
from mediator_hf.runtime.wording import some

from .encoder_packing import Precision, compressed_tokenizer, encoder_settings, pack_encoder
from .public_text import public_prompts

LARGE_MULTILINGUAL = "ibm-granite/granite-embedding-311m-multilingual-r2"
SMALL_MULTILINGUAL = "ibm-granite/granite-embedding-97m-multilingual-r2"
DEEPER_ENCODER = "sentence-transformers/all-MiniLM-L12-v2"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# These have the default encoder as a companion. It tells close English requests apart, and keeps
# the difference between languages, which they were trained to lose.
MULTILINGUAL = (LARGE_MULTILINGUAL, SMALL_MULTILINGUAL)


class DefaultEncoder(NamedTuple):
    """A rung of the ladder is an encoder at one precision, with what is known without a download.

    It may be chosen if its `bytes`, with any companion's, are at most `largest_share` of the
    budget. If it `needs_spare`, the deltas must also be able to do without them.
    """

    hub_id: str
    width: int
    layer_parameters: int
    precision: Precision
    bytes: int
    largest_share: float
    needs_spare: bool

    def fits(self, budget_bytes: float, spare_bytes: float) -> bool:
        is_affordable = self.bytes <= spare_bytes or not self.needs_spare
        return is_affordable and self.bytes <= self.largest_share * budget_bytes


# The best comes first. Each encoder's first precision routes about as well as float32 does.
LADDER = (
    DefaultEncoder(LARGE_MULTILINGUAL, 768, 120_900_000, Precision(4, 3), 147_600_000, 0.6, True),
    DefaultEncoder(LARGE_MULTILINGUAL, 768, 120_900_000, Precision(4, 2), 122_400_000, 0.5, True),
    DefaultEncoder(LARGE_MULTILINGUAL, 768, 120_900_000, Precision(3, 2), 108_600_000, 0.5, True),
    # In English this one is weaker than those below it, so it has to be cheap.
    DefaultEncoder(SMALL_MULTILINGUAL, 384, 38_900_000, Precision(4, 4), 62_600_000, 0.2, False),
    DefaultEncoder(SMALL_MULTILINGUAL, 384, 38_900_000, Precision(4, 3), 54_000_000, 0.2, False),
    DefaultEncoder(DEEPER_ENCODER, 384, 21_200_000, Precision(4, 2), 14_700_000, 0.5, True),
    DefaultEncoder(DEFAULT_ENCODER, 384, 10_600_000, Precision(4, 2), 9_100_000, 0.5, True),
    DefaultEncoder(DEFAULT_ENCODER, 384, 10_600_000, Precision(3, 2), 7_800_000, 0.5, False),
)
DEFAULT_ENCODERS = frozenset(rung.hub_id for rung in LADDER)
# These are for any other encoder, of which nobody has measured how few bits it can bear.
OTHER_PRECISIONS = (Precision(8, 4), Precision(4, 4), Precision(4, 2))
# Their cards say so, but a cached copy often lacks the card.
DEFAULT_LICENCE = "apache-2.0"
DEFAULT_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
POOLING_FILE = "1_Pooling/config.json"
CALIBRATION_PROMPTS = 350
# An encoder with this many tokens is taken to be multilingual, and gets fewer English prompts.
MULTILINGUAL_TOKENS, ENGLISH_AMONG_LANGUAGES = 100_000, 150
HUB_SECONDS = 10.0


def default_encoder(budget_bytes: float, spare_bytes: float) -> DefaultEncoder | None:
    """Return the best encoder that is cheap enough, or None if the router must use the centre."""
    return next((rung for rung in LADDER if rung.fits(budget_bytes, spare_bytes)), None)


def calibration_texts(tokens: int) -> list[str]:
    """Return the public texts to calibrate an encoder on, if its vocabulary has `tokens` tokens."""
    english = public_prompts()[0]
    if tokens < MULTILINGUAL_TOKENS:
        return english[:CALIBRATION_PROMPTS]
    others = files(__package__).joinpath("calibration_languages.txt").read_text("utf-8")
    return english[:ENGLISH_AMONG_LANGUAGES] + others.splitlines()


class _HubUnreachable(CheckpointError):
    """The Hub gave no answer at all, so it is not worth asking for another encoder."""


@dataclass
class PackedEncoder:
    """A packed encoder comes with its entry for the report, and its licence `notice`."""

    encoder: SentenceEncoder
    origin: EncoderReport
    notice: str


def _located(location: str) -> Source:
    """Find an encoder. A default one is given up on soon, so that a local merge cannot hang."""
    if location in DEFAULT_ENCODERS:
        if found := cached(location, DEFAULT_FILES):
            return found
        try:
            with reading("it from the Hub"):
                HfApi().model_info(location, timeout=HUB_SECONDS)
        except CheckpointError as error:
            if isinstance(error.__cause__, HfHubHTTPError):
                raise
            raise _HubUnreachable(str(error)) from error
        # With a revision, a folder that has its owner's name cannot be taken for it.
        location += "@main"
    source = locate(location)
    if source.hub_id and any(name.startswith(("LICEN", "NOTICE")) for name in source.sizes):
        with reading("its licence"):
            patterns = list(LICENCE_FILES)
            snapshot_download(source.hub_id, revision=source.revision, allow_patterns=patterns)
    if source.hub_id:
        with reading(POOLING_FILE), suppress(EntryNotFoundError):
            hf_hub_download(source.hub_id, POOLING_FILE, revision=source.revision)
    return source


def _pooling(source: Source) -> str:
    """Return "first" if the encoder's authors read its first token, and otherwise "mean"."""
    if not (source.folder / POOLING_FILE).is_file():
        # A copy that transformers cached lacks the file.
        return "first" if source.commit[0] in MULTILINGUAL else "mean"
    stated = source.json(POOLING_FILE)
    # Later releases of sentence-transformers name the mode, where earlier ones had a flag for each.
    is_first = stated.get("pooling_mode_cls_token") or stated.get("pooling_mode") == "cls"
    return "first" if is_first else "mean"


class EncoderSource:
    """This opens a sentence encoder, and makes the checks that need no weights."""

    def __init__(self, location: str) -> None:
        self.location = location
        try:
            self.source = _located(location)
            self._open()
        except CheckpointError as error:
            raise self._blamed(error) from error
        self.companion = self._companion() if self.source.commit[0] in MULTILINGUAL else None

    def _companion(self) -> "EncoderSource":
        try:
            return EncoderSource(DEFAULT_ENCODER)
        except CheckpointError as error:
            raise CheckpointError(
                f"the router's encoder {self.location!r} needs its companion {DEFAULT_ENCODER}: "
                f"{error.__cause__}"
            ) from error.__cause__

    def _blamed(self, error: CheckpointError) -> CheckpointError:
        return CheckpointError(
            f"the router's encoder {self.location!r}: {error}. --router takes {CENTRE_ROUTER}, or "
            f"a model such as {DEFAULT_ENCODER}"
        )

    def _open(self) -> None:
        source = self.source
        if source.is_adapter:
            raise CheckpointError("it is an adapter, not a whole model")
        source.weight_files()
        with reading("config.json"), torch.device("meta"):
            self.config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
            self.layout = AutoModel.from_config(self.config, trust_remote_code=False)
        reads_text = self.layout.main_input_name == "input_ids" and not self.config.sub_configs
        if self.config.is_encoder_decoder or not reads_text:
            raise CheckpointError(f"it is a {self.config.model_type} model, not a text encoder")
        if getattr(self.config, "quantization_config", None):
            raise CheckpointError("it is quantized; give the model that it was made from")
        self.tokenizer: Any = load_tokenizer(source, self.config, trust_remote_code=False)
        if self.tokenizer is None:
            raise CheckpointError("it has no tokenizer files")
        with reading("its tokenizer and embeddings"):
            self.tokenizer_bytes = len(compressed_tokenizer(self.tokenizer))
            tokens = max(self.tokenizer.get_vocab().values()) + 1
            rows, self.width = self.layout.get_input_embeddings().weight.shape
        if tokens > rows:
            raise CheckpointError(f"it has {tokens:,} tokens, but {rows:,} embedding rows")
        self.pooling = _pooling(source)
        measured = [rung.precision for rung in LADDER if rung.hub_id == source.commit[0]]
        self.precisions = measured or OTHER_PRECISIONS

    def packed_bytes(self, precision: Precision) -> int:
        """Return the size that the encoder would have, without packing it."""
        settings = encoder_settings(self.layout, precision, self.tokenizer_bytes, self.pooling)
        beside = self.companion.packed_bytes(self.companion.precisions[0]) if self.companion else 0
        with torch.device("meta"):
            return module_bytes(SentenceEncoder(settings)) + beside

    @property
    def least_bytes(self) -> int:
        return self.packed_bytes(self.precisions[-1])

    def precision_within(self, spare_bytes: float) -> Precision:
        """Return the finest precision that fits in the spare bytes, or else the coarsest."""
        fitting = (bits for bits in self.precisions if self.packed_bytes(bits) <= spare_bytes)
        return next(fitting, self.precisions[-1])

    def _model(self) -> Any:
        """Load the encoder, and refuse it unless the router could run it."""
        self.source.fetch_weights()
        with reading("its weights"), no_library_bars(), torch.random.fork_rng(devices=[]):
            model, info = AutoModel.from_pretrained(
                self.source.folder,
                dtype=torch.float32,
                # On short texts it is several times quicker than the fused kind.
                attn_implementation="eager",
                trust_remote_code=False,
                output_loading_info=True,
            )
        # transformers fills these with random numbers. The pooler is never run.
        if missing := sorted(key for key in info["missing_keys"] if not key.startswith("pooler.")):
            raise CheckpointError(f"its weights lack {some(missing)}")
        weights = model.named_parameters()
        if bad := [name for name, weight in weights if not weight.isfinite().all()]:
            raise CheckpointError(f"it has NaN or infinity in {some(bad)}")
        ids = torch.full((1, MAX_TOKENS), len(self.tokenizer) - 1)
        table = model.get_input_embeddings().weight
        with reading(f"a text of {MAX_TOKENS} tokens with it"):
            usual, routers = model(input_ids=ids)[0], model(inputs_embeds=table[ids])[0]
        if not torch.allclose(usual, routers, atol=1e-3):
            raise CheckpointError("it gives other results when its token embeddings are passed in")
        return model

    @torch.no_grad()
    def packed(self, precision: Precision, tensors: str = "router.encoder") -> PackedEncoder:
        """Fetch the weights, pack them, and try the result, which is saved as `tensors`."""
        texts, source = calibration_texts(len(self.tokenizer)), self.source
        try:
            model = self._model()
            with reading("its layers"):
                encoder = pack_encoder(model, self.tokenizer, precision, self.pooling, texts)
                # A copy is tried, so that what is passed on holds nothing unpacked.
                copy.deepcopy(encoder)(texts[:1])
        except CheckpointError as error:
            raise self._blamed(error) from error
        origin = EncoderReport(
            source=source.hub_id and f"{source.hub_id}@{source.revision}",
            license=DEFAULT_LICENCE if source.hub_id in DEFAULT_ENCODERS else source.licence(),
            bytes=sum(buffer.nbytes for buffer in encoder.buffers()),
        )
        notice = encoder_notice(origin, source.folder, tensors)
        if self.companion is None:
            return PackedEncoder(encoder, origin, notice)
        second = self.companion.packed(self.companion.precisions[0], f"{tensors}.companion")
        origin.companion, origin.bytes = second.origin.source, origin.bytes + second.origin.bytes
        encoder.companion, encoder.settings["companion"] = second.encoder, second.encoder.settings
        return PackedEncoder(encoder, origin, f"{notice}\n\n{second.notice}")


def chosen_encoder(
    wanted: str | None, budget_bytes: float, spare_bytes: float, has_a_choice: bool = True
) -> tuple[PackedEncoder | None, list[Note]]:
    """Return the encoder, or None for the centre, with a note if a default could not be had."""
    if wanted == CENTRE_ROUTER:
        return None, []
    if wanted is not None:
        source = EncoderSource(wanted)
        return source.packed(source.precision_within(spare_bytes)), []
    best = default_encoder(budget_bytes, spare_bytes)
    if not has_a_choice:
        cause = "it was made when every prompt went to one expert"
        return None, [_reads_with_centre(cause, "router_unneeded", (best or LADDER[-1]).hub_id)]
    if best is None:
        cause = f"a sentence encoder's {LADDER[-1].bytes / 1e6:.0f} MB is too large a share"
        return None, [_reads_with_centre(cause, "router_budget", DEFAULT_ENCODER)]
    packed = _first_available(rung for rung in LADDER if rung.fits(budget_bytes, spare_bytes))
    if packed is None:
        cause = "the sentence encoder could not be downloaded or read"
        return None, [_reads_with_centre(cause, "router_offline", best.hub_id)]
    if best.hub_id in MULTILINGUAL and not str(packed.origin.source).startswith(MULTILINGUAL):
        text = (
            "The router knows only English, since its multilingual encoder could not be downloaded "
            f"or read. {_how_to_change(best.hub_id)}"
        )
        return packed, [Note(text, "router_offline")]
    return packed, []


def _first_available(rungs: Iterable[DefaultEncoder]) -> PackedEncoder | None:
    """Pack the first of the rungs that can be had. A silent Hub is waited for only once."""
    failed: set[str] = set()
    hub_answers = True
    for rung in rungs:
        parts = [rung.hub_id, DEFAULT_ENCODER] if rung.hub_id in MULTILINGUAL else [rung.hub_id]
        is_at_hand = hub_answers or all(cached(hub_id, DEFAULT_FILES) for hub_id in parts)
        if rung.hub_id not in failed and is_at_hand:
            try:
                return EncoderSource(rung.hub_id).packed(rung.precision)
            except CheckpointError as error:
                failed.add(rung.hub_id)
                hub_answers = hub_answers and not isinstance(error.__cause__, _HubUnreachable)
    return None


def _how_to_change(hub_id: str) -> str:
    return f"To change it, run `mediator refit --router {hub_id}` with every expert's prompts."


def _reads_with_centre(cause: str, kind: str, better: str) -> Note:
    return Note(
        f"The router reads with the centre, since {cause}. That follows wording more than meaning. "
        + _how_to_change(better),
        kind,
    )
