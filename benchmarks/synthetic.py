"""A merged model with random weights and random deltas of every encoding, for timing."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from mediator_hf import MediatorConfig, MediatorForCausalLM
from mediator_hf.compression.encoders.sparse import pack_sparse
from mediator_hf.runtime.deltas import Delta

# The shapes of SmolLM2-135M.
SHAPES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
SHAPES |= {"num_key_value_heads": 3}
LAYERS, VOCABULARY = 30, 49152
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


def random_model(layers: int = LAYERS) -> MediatorForCausalLM:
    """Its vocabulary shrinks with its depth, so that the head keeps its share of the work."""
    sizes = {"vocab_size": VOCABULARY * layers // LAYERS // 64 * 64, "num_hidden_layers": layers}
    stock = LlamaConfig(**SHAPES, **sizes, tie_word_embeddings=True)
    shapes = {n: p.shape for n, p in AutoModelForCausalLM.from_config(stock).named_parameters()}
    by_expert = [
        [
            random_delta(specs[index % len(specs)] if len(shape) > 1 else "whole:0:float32", shape)
            for index, shape in enumerate(shapes.values())
        ]
        for specs in EXPERTS.values()
    ]
    config = MediatorConfig(
        text_config=stock,
        expert_names=list(EXPERTS),
        fallback="light",
        tensor_names=list(shapes),
        deltas=[[delta.spec for delta in own] for own in by_expert],
        end_tokens=[[] for _ in EXPERTS],
        unknown_tokens=[[] for _ in EXPERTS],
    )
    model = MediatorForCausalLM(config).eval()
    for held, own in zip(model.experts, by_expert, strict=True):
        held.update({str(index): delta for index, delta in enumerate(own)})
    return model
