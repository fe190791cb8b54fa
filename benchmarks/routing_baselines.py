"""The router is compared with these classifiers, which people would write themselves."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_union
from transformers import AutoModel, AutoTokenizer

from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.routing.encoder_choice import DEEPER_ENCODER

Features = Callable[[Sequence[str]], Any]

INVERSE_PENALTIES = (1.0, 10.0, 100.0)
BASE_OFFSETS = np.arange(-4, 4.1, 0.25)
# In validation, the off-topic prompts carry this share of the score.
OFF_TOPIC_SHARE = 0.25
EVERYDAY_PROMPTS = 1000


def tf_idf(corpus: Sequence[str]) -> Features:
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True)
    return make_union(words, characters).fit(corpus).transform


@cache
def _encoder() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(DEEPER_ENCODER), AutoModel.from_pretrained(DEEPER_ENCODER)


@cache
@torch.no_grad()
def _embedding(text: str) -> np.ndarray:
    tokenizer, model = _encoder()
    inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
    return torch.nn.functional.normalize(model(**inputs).last_hidden_state.mean(1))[0].numpy()


def sentence_embeddings(corpus: Sequence[str]) -> Features:
    """Embed with the encoder that the router uses on these sets, unquantised."""
    return lambda texts: np.stack([_embedding(text) for text in texts])


class Classifier:
    """This is a logistic regression, with the router's everyday prompts as the class `base`.

    The penalty and an offset for `base` are chosen by cross-validation on the training rows.
    """

    def __init__(
        self, featuriser: Callable[[Sequence[str]], Features], texts: list[str], labels: list[str]
    ) -> None:
        everyday = everyday_prompts()[:EVERYDAY_PROMPTS]
        self.features = featuriser(texts + everyday)
        inputs = self.features(texts + everyday)
        targets = np.array(labels + ["base"] * len(everyday))
        self.classes, off_topic = np.unique(targets), targets == "base"
        held_out = {c: np.zeros((len(targets), len(self.classes))) for c in INVERSE_PENALTIES}
        for inverse, (fit, rest) in product(held_out, StratifiedKFold(5).split(inputs, targets)):
            model = self._fitted(inverse, inputs[fit], targets[fit])
            held_out[inverse][rest] = model.decision_function(inputs[rest])

        def score(choice: tuple[float, float]) -> float:
            right = self._leaders(held_out[choice[0]], choice[1]) == targets
            weights = np.where(off_topic, OFF_TOPIC_SHARE, 1 - OFF_TOPIC_SHARE)
            return float(weights / np.where(off_topic, len(everyday), len(texts)) @ right)

        inverse, self.offset = max(product(held_out, BASE_OFFSETS), key=score)
        self.model = self._fitted(inverse, inputs, targets)

    @staticmethod
    def _fitted(inverse_penalty: float, inputs: Any, targets: np.ndarray) -> Any:
        model = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=300)
        return model.fit(inputs, targets)

    def _leaders(self, logits: np.ndarray, offset: float) -> np.ndarray:
        return self.classes[(logits + offset * (self.classes == "base")).argmax(1)]

    def leader(self, user_turns: Sequence[str]) -> str:
        """Return the leader of the latest turn with a topic, so a follow-up keeps its expert."""
        logits = self.model.decision_function(self.features(user_turns))
        return next(
            (name for name in self._leaders(logits, self.offset)[::-1] if name != "base"), "base"
        )
