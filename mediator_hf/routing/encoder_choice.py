"""Choose what the topic router reads with, and pack it to suit the budget."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from huggingface_hub import HfApi, snapshot_download
from transformers import AutoConfig, AutoModel

from mediator_hf.checkpoints.problems import reading, some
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

from .encoder_packing import (
    COARSE,
    FINE,
    MEDIUM,
    Precision,
    compressed_tokenizer,
    encoder_settings,
    pack_encoder,
)
from .public_text import public_prompts

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# This is twice as deep, and is used when the deltas can spare its bytes.
DEEPER_ENCODER = "sentence-transformers/all-MiniLM-L12-v2"
DEFAULT_ENCODERS = (DEFAULT_ENCODER, DEEPER_ENCODER)
# Their cards say so, but a cached copy often lacks the card.
DEFAULT_LICENCE = "apache-2.0"
DEFAULT_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
# These are their sizes at the coarsest. Knowing them spares a small merge the download.
DEFAULT_ENCODER_BYTES, DEEPER_ENCODER_BYTES = 9_400_000, 15_000_000
# The default encoder is used if it takes no more than this share of the budget.
LARGEST_SHARE = 0.5
CALIBRATION_PROMPTS = 350
HUB_SECONDS = 10.0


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
        with reading("it from the Hub"):
            HfApi().model_info(location, timeout=HUB_SECONDS)
        # With a revision, a folder that has its owner's name cannot be taken for it.
        location += "@main"
    source = locate(location)
    if source.hub_id and any(name.startswith(("LICEN", "NOTICE")) for name in source.sizes):
        with reading("its licence"):
            patterns = list(LICENCE_FILES)
            snapshot_download(source.hub_id, revision=source.revision, allow_patterns=patterns)
    return source


class EncoderSource:
    """This opens a sentence encoder, and makes the checks that need no weights."""

    def __init__(self, location: str) -> None:
        self.location = location
        try:
            self.source = _located(location)
            self._open()
        except CheckpointError as error:
            raise self._blamed(error) from error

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

    def packed_bytes(self, precision: Precision) -> int:
        """Return the size that the encoder would have, without packing it."""
        with torch.device("meta"):
            blank = SentenceEncoder(encoder_settings(self.layout, precision, self.tokenizer_bytes))
        return module_bytes(blank)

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
    def packed(self, spare_bytes: float) -> PackedEncoder:
        """Pack the encoder, in more bits if those fit in the bytes that the deltas can spare."""
        fitting = (bits for bits in (FINE, MEDIUM) if self.packed_bytes(bits) <= spare_bytes)
        precision = next(fitting, COARSE)
        texts, source = public_prompts()[0][:CALIBRATION_PROMPTS], self.source
        try:
            model = self._model()
            with reading("its layers"):
                encoder = pack_encoder(model, self.tokenizer, precision, texts)
                # A copy is tried, so that what is passed on holds nothing unpacked.
                copy.deepcopy(encoder)(texts[:1])
        except CheckpointError as error:
            raise self._blamed(error) from error
        origin = EncoderReport(
            source=source.hub_id and f"{source.hub_id}@{source.revision}",
            license=DEFAULT_LICENCE if source.hub_id in DEFAULT_ENCODERS else source.licence(),
            bytes=sum(buffer.nbytes for buffer in encoder.buffers()),
        )
        return PackedEncoder(encoder, origin, encoder_notice(origin, source.folder))


def chosen_encoder(
    wanted: str | None, budget_bytes: float, spare_bytes: float
) -> tuple[PackedEncoder | None, list[Note]]:
    """Return the encoder, or None for the centre with a note on why, unless that was `wanted`."""
    if wanted is not None:
        return None if wanted == CENTRE_ROUTER else EncoderSource(wanted).packed(spare_bytes), []
    if budget_bytes * LARGEST_SHARE < DEFAULT_ENCODER_BYTES:
        cause = f"a sentence encoder's {DEFAULT_ENCODER_BYTES / 1e6:.0f} MB is too large a share"
        return None, [_reads_with_centre(cause, "router_budget")]
    locations = [DEFAULT_ENCODER]
    if spare_bytes >= DEEPER_ENCODER_BYTES:
        locations.insert(0, DEEPER_ENCODER)
    for location in locations:
        with suppress(CheckpointError):
            return EncoderSource(location).packed(spare_bytes), []
    cause = "the sentence encoder could not be downloaded or read"
    return None, [_reads_with_centre(cause, "router_offline")]


def _reads_with_centre(cause: str, kind: str) -> Note:
    return Note(
        f"The router reads with the centre, since {cause}. That follows wording more than meaning. "
        f"To change it, run `mediator refit --router {DEFAULT_ENCODER}` with the same prompts.",
        kind,
    )
