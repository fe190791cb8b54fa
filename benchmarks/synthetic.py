"""A merged model with random weights and random deltas of every encoding, for timing."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from mediator_hf import MediatorConfig, MediatorForCausalLM
from mediator_hf.compression.encoders.sparse import pack_sparse
from mediator_hf.runtime.configuration_mediator import ExpertRecord
from mediator_hf.runtime.deltas import Delta

# These are the shapes of SmolLM2.
SHAPES = {
    "135M": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "num_hidden_layers": 30,
    },
    "1.7B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "num_hidden_layers": 24,
    },
}
# This has the layers of an 8B Llama, for counting operations.
SHAPES["narrow"] = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 32,
}
VOCABULARY = 49152
# Each expert's matrices take these encodings in turn. Its norms are stored whole.
EXPERTS = {
    "light": ["int4:8:float32", "int4:16:float32", "int4:30:float32"],
    "light2": ["int4:24:float32", "int4:12:float32"],
    "light3": ["int4:10:float32", "int4:20:float32"],
    "int4": ["int4:100:float32", "int4:150:float32", "int4:190:float32"],
    "grid": ["grid:1:bfloat16", "grid:2:bfloat16"],
    "sparse": ["sparse"],
    "factors": ["factors:32:bfloat16"],
    "whole": ["whole:0:float32"],
}
# The demo's merge has three experts like the first three, and its Instruct model is like the last.
DEMO_LIKE_EXPERTS = {
    "light": ["int4:4:float32", "int4:8:float32", "int4:16:float32"],
    "light2": ["int4:4:float32", "int4:16:float32"],
    "light3": ["int4:8:float32", "int4:12:float32"],
    "heavy": [
        "int4:76:float32",
        *["grid:2:bfloat16"] * 3,
        *["grid:4:bfloat16"] * 2,
        "int4:128:float32",
        "grid:1:bfloat16",
    ],
}
SPARSE_DENSITY = 0.14


def random_delta(spec: str, shape: torch.Size) -> Delta:
    if spec == "sparse":
        kept = torch.rand(shape) < SPARSE_DENSITY
        return pack_sparse(1e-3 * torch.randn(shape), kept, torch.bfloat16)
    delta = Delta.from_spec(spec, shape)
    for name, buffer in delta.named_buffers():
        if buffer.is_floating_point():
            buffer.fill_(1.0 if len(shape) == 1 else 1e-5)
        else:
            buffer.random_(16 if name == "exponents" else 256)
    return delta


def random_model(
    layers: int | None = None, size: str = "135M", experts: dict[str, list[str]] = EXPERTS
) -> MediatorForCausalLM:
    """With fewer `layers` the vocabulary shrinks too, so that the head keeps its share of work."""
    stock = LlamaConfig(**SHAPES[size], vocab_size=VOCABULARY, tie_word_embeddings=True)
    if layers is not None:
        stock.vocab_size = VOCABULARY * layers // stock.num_hidden_layers // 64 * 64
        stock.num_hidden_layers = layers
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(stock).named_parameters()
    shapes = {name: parameter.shape for name, parameter in parameters}
    by_expert = [
        [
            random_delta(specs[index % len(specs)] if len(shape) > 1 else "whole:0:float32", shape)
            for index, shape in enumerate(shapes.values())
        ]
        for specs in experts.values()
    ]
    config = MediatorConfig(
        text_config=stock,
        experts=[
            ExpertRecord(name, f"{number:016x}", [delta.spec for delta in deltas], [], [], None, {})
            for number, (name, deltas) in enumerate(zip(experts, by_expert, strict=True))
        ],
        fallback="light",
        tensor_names=list(shapes),
        shared_sampling={},
    )
    model = MediatorForCausalLM(config).eval()
    for held, deltas in zip(model.experts.children(), by_expert, strict=True):
        held.update({str(index): delta for index, delta in enumerate(deltas)})
    return model
