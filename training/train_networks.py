"""Train the router's networks: python training/train_networks.py WORK [PART ...]

It reads only the model-written text in training/text and in the package, and writes each part into
mediator_hf/routing/networks.safetensors. A family's part depends on the large finder. Embeddings
are kept in WORK.
"""

import argparse
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from decisions import Trainer
from finder import trained_finder
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from mediator_hf import routing
from mediator_hf.routing import networks
from mediator_hf.routing.embedding import encoder_states
from mediator_hf.routing.encoder_choice import (
    DEEPER_ENCODER,
    DEFAULT_ENCODER,
    LARGE_MULTILINGUAL,
    MULTILINGUAL,
    SMALL_MULTILINGUAL,
    EncoderSource,
)
from mediator_hf.routing.networks import FAMILIES, FINDERS, NETWORKS_FILE
from mediator_hf.routing.stored_router import blank_router
from mediator_hf.routing.teaching import Teacher
from mediator_hf.runtime.conversation_routing import Embed
from mediator_hf.runtime.route_networks import RouteNetworks
from mediator_hf.runtime.sentence_encoder import MAX_TOKENS, SentenceEncoder, beside

FILE = Path(routing.__file__).with_name(NETWORKS_FILE)
TURNS = {"large": 200_000, "small": 60_000}
CENTRE, CENTRE_LAYERS = "HuggingFaceTB/SmolLM2-135M", 4
READERS = {
    "mean": (DEEPER_ENCODER, DEFAULT_ENCODER),
    "first": (SMALL_MULTILINGUAL, LARGE_MULTILINGUAL),
    "paired": (SMALL_MULTILINGUAL, LARGE_MULTILINGUAL),
    "centre": (CENTRE,),
}


def save(part: str, weights: Iterable[Tensor]) -> None:
    """Put a part's weights into the package's file, in int8 with a step for each tensor."""
    tensors = [weight.detach().flatten() for weight in weights]
    steps = torch.stack([tensor.abs().max() / 127 for tensor in tensors])
    codes = torch.cat(
        [(tensor / step).round() for tensor, step in zip(tensors, steps, strict=True)]
    )
    stored = safetensors.torch.load(FILE.read_bytes()) if FILE.exists() else {}
    stored |= {f"{part}.codes": codes.to(torch.int8), f"{part}.steps": steps}
    FILE.write_bytes(safetensors.torch.save(stored))
    networks._stored.cache_clear()


def decision_weights(trained: RouteNetworks) -> list[Tensor]:
    return [w for name, w in trained.named_parameters() if not name.startswith("finder.")]


@contextmanager
def kept_states(hub_id: str, embed: Embed, work: Path) -> Iterator[Embed]:
    """Yield a function that embeds each text only once, and keeps the states in `work`."""
    file = work / f"{hub_id.partition('/')[2]}.states"
    known = pickle.loads(file.read_bytes()) if file.exists() else {}

    def states(texts: list[str]) -> Tensor:
        if new := [text for text in texts if text not in known]:
            with torch.no_grad():
                known.update(zip(new, embed(new).half().numpy(), strict=True))
        return torch.stack([torch.from_numpy(known[text]) for text in texts])

    try:
        yield states
    finally:
        file.write_bytes(pickle.dumps(known))


def lone_encoder(hub_id: str, work: Path) -> SentenceEncoder:
    """Return an encoder as a merge packs it, but without any companion."""
    if not (packed := work / f"{hub_id.partition('/')[2]}.encoder").exists():
        source = EncoderSource(hub_id)
        source.companion = None
        torch.save(source.packed(source.precisions[:2][-1]).encoder, packed)
    return torch.load(packed, weights_only=False)


@contextmanager
def teacher_of(hub_id: str, work: Path, is_paired: bool) -> Iterator[Teacher]:
    """Yield a teacher that embeds as a merge does, with the default companion if it `is_paired`."""
    tokenizer = AutoTokenizer.from_pretrained(CENTRE)
    with ExitStack() as stack:
        if hub_id == CENTRE:
            model = AutoModel.from_pretrained(hub_id, dtype=torch.float32)
            reader = {"layers": CENTRE_LAYERS, "window": MAX_TOKENS - 1}
            reader |= {"lead": tokenizer.encode("\n"), "width": model.config.hidden_size}
            router = blank_router(reader, None, torch.inf)
            router.attach(model)
            embed = partial(router.centre_states, model, tokenizer, torch.device("cpu"))
            states = stack.enter_context(kept_states(hub_id, embed, work))
        else:
            names = [hub_id, DEFAULT_ENCODER] if is_paired else [hub_id]
            encoders = [lone_encoder(name, work) for name in names]
            states, *second = (
                stack.enter_context(kept_states(name, partial(encoder_states, each), work))
                for name, each in zip(names, encoders, strict=True)
            )
            # Only the settings say that there is a companion, since its states are kept apart.
            if is_paired:
                encoders[0].settings["companion"] = encoders[1].settings
                states = partial(paired_states, states, *second)
            reader = {"layers": 0, "width": encoders[0].vocabulary.shape[1]}
            router = blank_router(reader, encoders[0], torch.inf)
        router.set_tokenizer(tokenizer)
        yield Teacher(router, states)


def paired_states(first: Embed, second: Embed, texts: list[str]) -> Tensor:
    return beside(first(texts), second(texts))


def train_family(family: str, work: Path) -> None:
    # A router cannot be built without the family's part, so untrained weights stand in at first.
    save(family, decision_weights(RouteNetworks(**FINDERS["large"])))
    with ExitStack() as stack:
        made = (teacher_of(hub_id, work, family == "paired") for hub_id in READERS[family])
        teachers = [stack.enter_context(teacher) for teacher in made]
        trainer = Trainer(teachers[0].router.networks, teachers, READERS[family][0] in MULTILINGUAL)
        for train in (trainer.train_judge, trainer.train_weigher, trainer.train_gate):
            print(f"{family}, {train.__name__}: loss {train()}", flush=True)
    save(family, decision_weights(trainer.networks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", default=[*FINDERS, *FAMILIES])
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        if part in FINDERS:
            sizes = FINDERS[part]
            save(part, trained_finder(sizes["buckets"], sizes["width"], TURNS[part]).parameters())
        else:
            train_family(part, arguments.work)


if __name__ == "__main__":
    main()
