"""Fit the best plain classifier on a sentence encoder, as someone without the router would."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.covariance import shrunk_covariance
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.utils.class_weight import compute_sample_weight
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file

from mediator_hf.job.everyday import everyday_prompts

# A scorer turns features [rows, width] into scores [rows, classes].
Scorer = Callable[[np.ndarray], np.ndarray]

FALLBACK = "base"
FOLDS = 5
# In validation, the off-topic prompts carry this share of the score.
OFF_TOPIC_SHARE = 0.25
EVERYDAY_PROMPTS = 1000
MOST_TOKENS, BATCH_TEXTS = 512, 16


class Embedder:
    """This embeds texts with an unquantised encoder, and keeps the embeddings in `folder`.

    `source` is a Hub id, which may end in `@revision`.
    """

    def __init__(self, source: str, folder: Path) -> None:
        self.hub_id, _, revision = source.partition("@")
        self.revision, self.file = revision or None, folder / "embeddings.pt"
        self.known = torch.load(self.file) if self.file.exists() else {}

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.hub_id, revision=self.revision)

    @cached_property
    def model(self) -> Any:
        return AutoModel.from_pretrained(self.hub_id, revision=self.revision, dtype=torch.float32)

    @cached_property
    def pools_first_token(self) -> bool:
        file = cached_file(self.hub_id, "1_Pooling/config.json", revision=self.revision)
        return json.loads(Path(file).read_text())["pooling_mode_cls_token"]

    @torch.no_grad()
    def _embedded(self, texts: list[str]) -> torch.Tensor:
        inputs = self.tokenizer(
            texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
        )
        states = self.model(**inputs).last_hidden_state
        sums = (states * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(states[:, 0] if self.pools_first_token else sums)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return unit vectors, shaped [texts, width]."""
        if new := sorted({*texts} - self.known.keys(), key=lambda text: (len(text), text)):
            for start in tqdm(range(0, len(new), BATCH_TEXTS), "Embedding", disable=None):
                batch = new[start : start + BATCH_TEXTS]
                self.known.update(zip(batch, self._embedded(batch), strict=True))
            self.file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(self.known, unfinished := self.file.with_suffix(".unfinished"))
            unfinished.rename(self.file)
        return torch.stack([self.known[text] for text in texts]).numpy()


def logistic_regression(inverse_penalty: float, inputs: np.ndarray, targets: np.ndarray) -> Scorer:
    model = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=300)
    return model.fit(inputs, targets).decision_function


def shrunk_lda(shrinkage: float, inputs: np.ndarray, targets: np.ndarray) -> Scorer:
    """Fit a linear discriminant in which every class has the same prior and the same weight."""
    means = np.stack([inputs[targets == target].mean(0) for target in np.unique(targets)])
    residuals, weights = inputs - means[targets], compute_sample_weight("balanced", targets)
    covariance = (residuals.T * weights) @ residuals / len(inputs)
    directions = np.linalg.solve(shrunk_covariance(covariance, shrinkage), means.T)
    return lambda features: features @ directions - (means.T * directions).sum(0) / 2


def kernel_ridge(gamma: float, penalty: float, inputs: np.ndarray, targets: np.ndarray) -> Scorer:
    model = KernelRidge(alpha=penalty, kernel="rbf", gamma=gamma)
    one_hot = np.eye(targets.max() + 1, dtype=inputs.dtype)[targets]
    return model.fit(inputs, one_hot, compute_sample_weight("balanced", targets)).predict


CANDIDATES = {
    **{f"logistic regression, C {c}": partial(logistic_regression, c) for c in (1, 10, 100)},
    **{f"LDA, shrinkage {share}": partial(shrunk_lda, share) for share in (0.1, 0.3, 0.6, 0.9)},
    **{
        f"RBF kernel ridge, gamma {gamma}, penalty {penalty}": partial(kernel_ridge, gamma, penalty)
        for gamma in (0.3, 1)
        for penalty in (0.1, 1)
    },
}


def best_offset(scores: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Return the best weighted accuracy of held-out `scores`, and the offset that reaches it.

    The offset is added to the fallback's score, which is in column 0. Every cut between two rows
    is tried, so the scale of the scores does not matter.
    """
    off_topic = targets == 0
    margins = scores[:, 1:].max(1) - scores[:, 0]
    has_right_expert = scores[:, 1:].argmax(1) + 1 == targets
    if_fallen_back = OFF_TOPIC_SHARE * off_topic / off_topic.sum()
    if_routed = (1 - OFF_TOPIC_SHARE) * has_right_expert / (~off_topic).sum()
    order = margins.argsort()
    accuracies = if_routed.sum() + (if_fallen_back - if_routed)[order].cumsum()[:-1]
    cut = accuracies.argmax()
    return float(accuracies[cut]), float(margins[order[cut : cut + 2]].mean())


class Classifier:
    """This is the candidate that cross-validation on the train rows finds best.

    It reads the vectors of its `embedders` side by side. The package's everyday prompts are the
    fallback's class, whose offset is tuned too.
    """

    def __init__(self, embedders: Sequence[Embedder], texts: list[str], labels: list[str]) -> None:
        everyday = everyday_prompts()[:EVERYDAY_PROMPTS]
        self.embedders, self.classes = embedders, list(dict.fromkeys([FALLBACK, *labels]))
        targets = np.array([*map(self.classes.index, labels), *[0] * len(everyday)])
        seen = [embedder(texts + everyday) for embedder in embedders]
        # Some encoders crowd all texts together. Rescaled, they all suit one grid of settings.
        self.scales = [(rows.mean(0), np.sqrt(len(seen) * rows.var(0).sum())) for rows in seen]
        inputs = self.features(texts + everyday)
        folds = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(inputs, targets))
        trials = {}
        for name, fit in CANDIDATES.items():
            held_out = np.zeros((len(targets), len(self.classes)))
            for fitted, rest in folds:
                held_out[rest] = fit(inputs[fitted], targets[fitted])(inputs[rest])
            trials[name] = best_offset(held_out, targets)
        self.name = max(trials, key=lambda name: trials[name][0])
        self.offset, self.scorer = trials[self.name][1], CANDIDATES[self.name](inputs, targets)

    def features(self, texts: Sequence[str]) -> np.ndarray:
        parts = zip(self.embedders, self.scales, strict=True)
        return np.hstack([(embedder(texts) - mean) / spread for embedder, (mean, spread) in parts])

    def leaders(self, conversations: Sequence[Sequence[str]]) -> list[str]:
        """Return the class of each one's latest user turn with a topic, which follow-ups keep."""
        turns = [turn for user_turns in conversations for turn in user_turns]
        scores = self.scorer(self.features(turns))
        scores[:, 0] += self.offset
        best = dict(zip(turns, scores.argmax(1), strict=True))
        return [
            self.classes[next((best[turn] for turn in reversed(user_turns) if best[turn]), 0)]
            for user_turns in conversations
        ]
