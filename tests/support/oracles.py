"""Stock models that a merged one must match, and the ways in which the tests compare them."""

import copy

import pytest
import tiny
import torch
from stored import edited
from transformers import AutoModelForCausalLM

NAMES = ("math", "code", "qa")
# One prompt for each expert, of different lengths, that no router was fitted on.
PROMPTS = [tiny.gibberish(name, 1, seed=7)[0] for name in NAMES]
MIXED = ["code", {"math": 0.7, "qa": 0.3}, "base"]
QUICK = {"calibration_tokens": 64}
GREEDY = {"max_new_tokens": 6, "do_sample": False}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def batch(texts=PROMPTS, side="left"):
    return dict(tiny.tokenizer()(texts, padding=True, padding_side=side, return_tensors="pt"))


def ids(text):
    return batch([text])["input_ids"]


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def stock_experts(pool):
    return {name: load(path) for name, path in {**pool.experts, "base": pool.base}.items()}


def blend(models, route):
    """Return a stock model whose weights are those of `models`, weighted by `route`."""
    shares = {route: 1.0} if isinstance(route, str) else route
    model = copy.deepcopy(models["base"])
    states = {name: models[name].state_dict() for name in shares}
    model.load_state_dict(
        {
            key: sum(share * states[name][key] for name, share in shares.items())
            for key in model.state_dict()
        }
    )
    return model


def shares(route, row=0):
    return dict(zip(route.names, route.weights[row].tolist(), strict=True))


@torch.no_grad()
def assert_rows_match(model, models, routes=MIXED):
    """Check that each row is its stock blend: batched and alone, at once and token by token."""
    logits = model(**batch(side="right"), route=routes).logits
    stepwise = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True}
    stepwise |= {"return_dict_in_generate": True}
    together = torch.stack(model.generate(**batch(), route=routes, **stepwise).logits, 1)
    for row, (prompt, route) in enumerate(zip(PROMPTS, routes, strict=True)):
        stock, inputs = blend(models, route), batch([prompt])
        expected = stock(**inputs).logits[0]
        close(logits[row, : len(expected)], expected)
        close(model(**inputs, route=route).logits[0], expected)
        steps = torch.cat(stock.generate(**inputs, **stepwise).logits)
        close(together[row], steps)
        close(torch.cat(model.generate(**inputs, route=route, **stepwise).logits), steps)


def random_delta(encoding, shape, seed=0, rank=5):
    """Return a spec, its stored tensors, and their meaning, from the format's reference alone."""
    generator = torch.Generator().manual_seed(seed)
    width = shape[-1]
    height = torch.Size(shape).numel() // width

    def normal(*size):
        return torch.randn(size, generator=generator)

    def integers(low, high, *size):
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8)

    if encoding == "factors":
        left, right = 0.1 * normal(height, rank), 0.1 * normal(rank, width)
        return f"factors:{rank}:float32", {"left": left, "right": right}, (left @ right).view(shape)
    if encoding == "sparse":
        matrix = 0.05 * normal(height, width) * (normal(height, width) > 1)
        rows, columns = matrix.nonzero(as_tuple=True)
        counts = torch.stack([(block != 0).sum(1) for block in matrix.split(255, dim=1)], dim=1)
        stored = {"values": matrix[rows, columns], "offsets": (columns % 255).byte()}
        return f"sparse:{len(rows)}:float32", stored | {"counts": counts.byte()}, matrix.view(shape)
    if encoding == "grid":
        bits = 4 if rank % 4 == 3 else 1 + rank % 2
        codes, length = integers(0, 2**bits, height, width), -(-width * bits // 8)
        planes = torch.zeros(height, length, dtype=torch.uint8)
        for plane, part in enumerate(codes.split(length, dim=1)):
            planes[:, : part.shape[1]] += part << (plane * bits)
        steps, exponents = (0.02 * normal(height)).bfloat16(), integers(0, 12, width)
        matrix = (
            steps.float()[:, None] * (codes - (2**bits - 1) / 2) * 2 ** (-exponents.float() / 8)
        )
        stored = {"codes": planes, "steps": steps, "exponents": exponents}
        return f"grid:{bits}:bfloat16", stored, matrix.view(shape)

    def packed(codes):
        half = (codes.shape[1] + 1) // 2
        nibbles = codes[:, :half].clone()
        nibbles[:, : codes.shape[1] - half] += 16 * codes[:, half:]
        return nibbles

    left, right = integers(0, 16, rank, height), integers(0, 16, rank, width)
    strengths, exponents = 1e-3 * normal(rank), integers(0, 12, height + width)
    scales = 2 ** (-exponents.float() / 8)
    matrix = (left - 7.5).T @ torch.diag(strengths) @ (right - 7.5)
    matrix = scales[:height, None] * matrix * scales[height:]
    stored = {"left": packed(left), "right": packed(right)}
    stored |= {"strengths": strengths, "exponents": exponents}
    return f"int4:{rank}:float32", stored, matrix.view(shape)


def with_random_deltas(source, folder, encoding, base):
    """Return a copy of a lossless repository with random deltas, and the stock models it holds."""
    models = {name: copy.deepcopy(base) for name in (*NAMES, "base")}

    @torch.no_grad()
    def edit(config, tensors):
        for expert, name in enumerate(NAMES):
            for index, tensor in enumerate(config["tensor_names"]):
                parameter = models[name].get_parameter(tensor)
                # Ranks on both sides of the one at which the 4-bit kernel takes over.
                rank, seed = (5, 44)[index % 2], 1000 * expert + index
                spec, stored, dense = random_delta(encoding, parameter.shape, seed, rank)
                parameter += dense
                config["experts"][expert]["deltas"][index] = spec
                del tensors[f"experts.{expert}.{index}.tensor"]
                tensors |= {f"experts.{expert}.{index}.{k}": v for k, v in stored.items()}

    return edited(source, folder, edit), models


def packed_row(texts=PROMPTS):
    sequences = [ids(text)[0] for text in texts]
    positions = [torch.arange(len(tokens)) for tokens in sequences]
    return {"input_ids": torch.cat(sequences)[None], "position_ids": torch.cat(positions)[None]}


@torch.no_grad()
def assert_packed_rows_match(model, models, texts=PROMPTS):
    alone = [blend(models, r)(ids(text)).logits for text, r in zip(texts, MIXED, strict=True)]
    close(model(**packed_row(texts), route=MIXED).logits, torch.cat(alone, dim=1))
