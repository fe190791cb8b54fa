"""One vocabulary for the whole pool, matched by token text."""

import copy
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mediator_hf.runtime.errors import CheckpointError

from .info import TokenizerInfo

ABSENT = -1


class Vocabulary:
    """The base's tokens keep their ids, and the experts' added tokens follow them.

    `rows[name]` gives, for each merged id, that checkpoint's own row, or ABSENT. The tokenizer
    starts every text with the base's start token, so `respelt[name]` maps that token to the one
    which a checkpoint has in its place, and whose row it must read there.
    """

    def __init__(
        self,
        base_tokenizer: PreTrainedTokenizerBase,
        tokenizer_infos: Mapping[str, TokenizerInfo],
        row_counts: Mapping[str, int],
    ) -> None:
        self.tokenizer = copy.deepcopy(base_tokenizer)
        self.ids: dict[str, int] = self.tokenizer.get_vocab()
        for name, tokenizer_info in tokenizer_infos.items():
            new = [
                token
                for text, token in tokenizer_info.added.items()
                if text not in self.ids and tokenizer_info.ids[text] < row_counts[name]
            ]
            if new:
                self.tokenizer.add_tokens(
                    sorted(new, key=lambda token: tokenizer_info.ids[token.content])
                )
                self.ids = self.tokenizer.get_vocab()
        if len(set(self.ids.values())) < len(self.ids):
            raise CheckpointError("base: its tokenizer gives one id to two tokens")

        pairs = {
            name: self._pairs(tokenizer_infos[name], count) for name, count in row_counts.items()
        }
        self.size = max(*row_counts.values(), *(int(ids.max()) + 1 for ids, _ in pairs.values()))
        self.rows = {
            name: torch.full((self.size,), ABSENT).index_put_((ids,), rows)
            for name, (ids, rows) in pairs.items()
        }
        self._row_counts = row_counts
        self.respelt = {
            name: {
                old: new
                for old, new in info.respelt.items()
                if self.ids[old] < self.size and self.rows[name][self.ids[old]] == ABSENT
            }
            for name, info in tokenizer_infos.items()
        }

    def _pairs(self, tokenizer_info: TokenizerInfo, count: int) -> tuple[Tensor, Tensor]:
        """Merged ids and own rows. Padding keeps its place unless a token has taken it."""
        rows = {self.ids[text]: row for text, row in tokenizer_info.ids.items() if row < count}
        padding = set(range(count)).difference(tokenizer_info.ids.values(), self.ids.values())
        rows |= {row: row for row in padding}
        return torch.tensor(list(rows)), torch.tensor(list(rows.values()))

    def is_unchanged(self, name: str) -> bool:
        same_size = self._row_counts[name] == self.size
        return same_size and torch.equal(self.rows[name], torch.arange(self.size))

    def keeps_ids(self, name: str) -> bool:
        rows = self.rows[name]
        return bool(((rows == torch.arange(self.size)) | (rows == ABSENT)).all())

    def merged_ids(self, name: str, own_ids: list[int]) -> list[int]:
        rows = self.rows[name]
        return [int(i) for own in own_ids if own != ABSENT for i in (rows == own).nonzero()]

    def unknown_ranges(self, name: str) -> list[tuple[int, int]]:
        absent = (self.rows[name] == ABSENT).nonzero().flatten().tolist()
        runs = itertools.groupby(enumerate(absent), key=lambda pair: pair[1] - pair[0])
        return [(run[0][1], run[-1][1] + 1) for run in (list(group) for _, group in runs)]


class VocabularyTensor:
    """One embedding or head across the pool, with each checkpoint's rows at their merged ids."""

    def __init__(self, vocabulary: Vocabulary, read_own: Callable[[str], Tensor]) -> None:
        self._vocabulary, self._read_own = vocabulary, read_own
        self._contested = torch.stack([r == ABSENT for r in vocabulary.rows.values()]).any(0)
        self._means: Tensor | None = None

    def read(self, owner: str) -> Tensor:
        if self._vocabulary.is_unchanged(owner):
            return self._read_own(owner)
        rows = self._vocabulary.rows[owner]
        absent = rows == ABSENT
        merged = self._read_own(owner)[rows]
        if absent.any():
            merged[absent] = self._owners_means()[absent[self._contested]].to(merged.dtype)
        ids = self._vocabulary.ids
        for old, new in self._vocabulary.respelt[owner].items():
            merged[ids[old]] = merged[ids[new]]
        return merged

    def _owners_means(self) -> Tensor:
        """For each id that somebody lacks, the mean row of those who have it (else zero)."""
        if self._means is None:
            total, owners = torch.zeros(()), torch.zeros(())
            for owner, all_rows in self._vocabulary.rows.items():
                rows = all_rows[self._contested]
                values = self._read_own(owner)[rows].float()
                owned = (rows != ABSENT).view(-1, *[1] * (values.ndim - 1))
                total, owners = total + values.where(owned, 0), owners + owned
            self._means = total / owners.clamp(min=1)
        return self._means
