"""Save a tiny sentence encoder, and look at a router in ways that ignore its thresholds."""

import string
from pathlib import Path

import tiny
import torch
import transformers
import yaml
from oracles import NAMES, PROMPTS, batch, load

from mediator_hf.routing.stored_router import statistics_bytes

ENCODER_TERMS = "Use this encoder as you please."
TINY_MODEL_BYTES, TINY_LAYER_BYTES = 526_080, 147_968
# Unlike PROMPTS, these are in the words that each expert's prompts use.
TYPICAL = [tiny.prompts(name, 1, seed=7)[0] for name in NAMES]
PROBES = [
    *PROMPTS,
    *tiny.prompts("math", 4, seed=8),
    *tiny.prompts("chat", 2, seed=8),
    "Who is he?",
]


def beside_router(share, layers=3):
    """Return a budget that leaves `share` after the router, which is large beside a tiny model."""
    model_bytes = TINY_MODEL_BYTES + (layers - 3) * TINY_LAYER_BYTES
    return round(share + statistics_bytes(64, 3, model_bytes) / model_bytes, 3)


def shallow_pool(folder, names):
    """Save a base of one layer and its fine-tunes, which `auto` compresses sooner."""
    base = tiny.base_model(num_hidden_layers=1)
    experts = {name: tiny.save(tiny.fine_tuned(base, name), folder / name) for name in names}
    return {"base": tiny.save(base, folder / "base"), "experts": experts}


def save_encoder(folder, **changes):
    """Save a random BERT that reads one character at a time, with a card and a licence."""
    characters = string.ascii_letters + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters]
    tokens += [f"##{character}" for character in characters]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 128}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokens)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.BertModel(transformers.BertConfig(**sizes | changes))
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    Path(folder, "README.md").write_text("---\nlicense: mit\n---\n")
    Path(folder, "LICENSE").write_text(ENCODER_TERMS)
    return str(folder)


def chances(folder, texts=PROBES):
    """Return, by expert, the router's probability for each text."""
    route = load(folder).route(**batch(texts))
    return dict(zip(route.names, route.probabilities.T, strict=True))


def nearest(model, texts):
    """Return the likeliest expert for each text, whether or not it beats the fallback."""
    route = model.route(**batch(texts))
    beliefs = route.probabilities.clone()
    if model.config.router.get("confidence") != 0:
        beliefs[:, route.names.index(model.config.fallback)] = -1
    return [route.names[index] for index in beliefs.argmax(1)]


def recipe_of(folder):
    return yaml.safe_load((folder / "recipe.yaml").read_bytes())
