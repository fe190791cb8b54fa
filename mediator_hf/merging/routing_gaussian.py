import torch

from mediator_hf.runtime.router_gaussian import GaussianRouter

from .frames import chat_frame, wrapper_frame
from .routing import *


def blank_router(job):
    tokenizer = job.pool.tokenizer
    templates = {m.chat_template for m in job.members.values()} | {tokenizer.chat_template}
    chat = chat_frame(tokenizer, sorted(t for t in templates if isinstance(t, str)))
    prompts = [[s.prompt for s in own[:400]] for own in job.samples.values()]
    settings = {
        "kind": "gaussian",
        "classes": classes_of(job),
        "layers": max(1, len(job.anatomy.layers) // 10),
        "window": context_length(job, 256) - 1,
        "frames": [chat, wrapper_frame(tokenizer, prompts, chat)],
        "padding": sorted(
            {tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id} - {None}
        ),
        "lead": tokenizer.encode("\n", add_special_tokens=False)[-1:],
        "rank": 4,
    }
    return GaussianRouter(settings, job.pool.config.hidden_size), prompts


def fit_gaussian_router(job, centre):
    router, prompts = blank_router(job)
    features = prompt_features(job, centre, router, [p for own in prompts for p in own])
    labels = torch.tensor([label for label, own in enumerate(prompts) for _ in own])
    for c in range(len(prompts)):
        router.means[c] = features[labels == c].mean(0)
        router.variances[c] = features[labels == c].var(0) + 1e-8
    d = router.distances(features)
    for c in range(len(prompts)):
        router.limits[c] = d[labels == c, c].max() * 1.5
    return account(job, router, 0.5, labels, router.decide(features, fallback_row(job), 2, 0.5)[0])
