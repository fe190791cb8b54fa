"""Chooses what the topic router reads with, and packs it to suit the budget."""

from dataclasses import dataclass
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModel, AutoTokenizer

from mediator_hf.checkpoints.members import licence
from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import Source, locate
from mediator_hf.compression.sentence_encoder import (
    COARSE,
    FINE,
    Precision,
    compressed_tokenizer,
    encoder_settings,
    pack_encoder,
)
from mediator_hf.notes import Note
from mediator_hf.options import CENTRE_ROUTER
from mediator_hf.repository.licences import encoder_notice
from mediator_hf.repository.router_report import EncoderReport
from mediator_hf.routing.public_text import public_prompts
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.loading import LICENCE_FILES
from mediator_hf.runtime.sentence_encoder import SentenceEncoder

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# At its coarsest. Knowing it spares a small merge the download.
DEFAULT_ENCODER_BYTES = 9_400_000
# The default encoder is used if it takes no more than this share of the budget.
LARGEST_SHARE = 0.5
CALIBRATION_PROMPTS = 350


@dataclass
class PackedEncoder:
    encoder: SentenceEncoder
    origin: EncoderReport
    notice: str


class EncoderSource:
    """A sentence encoder that has passed the checks that need no weights."""

    def __init__(self, location: str) -> None:
        self.name = f"the router's encoder {location!r}"
        try:
            self.source: Source = locate(location)
            self.source.weight_files()
            self.config = self._config()
            with reading("its tokenizer and layout"), torch.device("meta"):
                self.tokenizer = AutoTokenizer.from_pretrained(
                    self.source.folder, trust_remote_code=False
                )
                self.layout = AutoModel.from_config(self.config)
            with reading("its tokenizer"):
                self.tokenizer_bytes = len(compressed_tokenizer(self.tokenizer))
        except CheckpointError as error:
            raise CheckpointError(f"{self.name}: {error}") from error
        if self.config.is_encoder_decoder or self.layout.main_input_name != "input_ids":
            raise CheckpointError(f"{self.name} is a {self.config.model_type}, not a text encoder")

    def _config(self) -> Any:
        with reading("config.json"):
            return AutoConfig.from_pretrained(self.source.folder, trust_remote_code=False)

    def packed_bytes(self, precision: Precision) -> int:
        with torch.device("meta"):
            blank = SentenceEncoder(encoder_settings(self.layout, precision, self.tokenizer_bytes))
        return sum(buffer.nbytes for buffer in blank.buffers())

    def packed(self, spare_bytes: float) -> PackedEncoder:
        """In more bits if those fit in the bytes that the deltas can spare."""
        source = self.source
        source.fetch_weights()
        with reading(self.name), torch.random.fork_rng(devices=[]):
            if source.hub_id:
                patterns = list(LICENCE_FILES)
                snapshot_download(source.hub_id, revision=source.revision, allow_patterns=patterns)
            model: Any = AutoModel.from_pretrained(source.folder, dtype=torch.float32)
            precision = FINE if self.packed_bytes(FINE) <= spare_bytes else COARSE
            texts = public_prompts()[0][:CALIBRATION_PROMPTS]
            encoder = pack_encoder(model, self.tokenizer, precision, texts)
        hub_id = source.hub_id and f"{source.hub_id}@{source.revision}"
        origin = EncoderReport(source=hub_id, license=licence(source))
        origin.bytes = sum(buffer.nbytes for buffer in encoder.buffers())
        return PackedEncoder(encoder, origin, encoder_notice(origin, source.folder))


def chosen_encoder(
    wanted: str | None, budget_bytes: float, spare_bytes: float
) -> tuple[PackedEncoder | None, list[Note]]:
    """None stands for the centre. The warnings say why, unless it was asked for."""
    if wanted is not None:
        return None if wanted == CENTRE_ROUTER else EncoderSource(wanted).packed(spare_bytes), []
    if budget_bytes * LARGEST_SHARE < DEFAULT_ENCODER_BYTES:
        cause = f"a sentence encoder's {DEFAULT_ENCODER_BYTES / 1e6:.0f} MB is over half the budget"
        return None, [_reads_with_centre(cause, "router_budget")]
    try:
        return EncoderSource(DEFAULT_ENCODER).packed(spare_bytes), []
    except CheckpointError:
        return None, [_reads_with_centre(f"{DEFAULT_ENCODER} could not be had", "router_offline")]


def _reads_with_centre(cause: str, kind: str) -> Note:
    return Note(
        f"The router reads with the centre, since {cause}. That follows wording more than meaning. "
        f"`mediator refit --router {DEFAULT_ENCODER}` changes it.",
        kind,
    )
