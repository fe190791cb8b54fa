"""Build one vocabulary for the whole pool, in which tokens are matched by their text."""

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
    """This is the merged vocabulary: the base's tokens, then those that the experts added.

    `rows[name]` is shaped [size], and gives that input's row for each merged id, or ABSENT. The
    tokenizer starts every text with the base's start token, so `respelt[name]` maps that token to
    the one which an input has in its place, and whose row it must read there.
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

        # Adapters usually share one description of their tokenizer, and then share their rows too.
        keys = {name: (id(tokenizer_infos[name]), count) for name, count in row_counts.items()}
        owners = {key: name for name, key in keys.items()}
        pairs = {key: self._pairs(tokenizer_infos[name], key[1]) for key, name in owners.items()}
        self.size = max(*row_counts.values(), *(int(ids.max()) + 1 for ids, _ in pairs.values()))
        shared = {
            key: torch.full((self.size,), ABSENT).index_put_((ids,), rows)
            for key, (ids, rows) in pairs.items()
        }
        self.rows = {name: shared[key] for name, key in keys.items()}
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
        """Return the merged ids that an input has rows for, and those rows.

        A row of padding keeps its place unless a token has taken it.
        """
        rows = {self.ids[text]: row for text, row in tokenizer_info.ids.items() if row < count}
        padding = set(range(count)).difference(tokenizer_info.ids.values(), self.ids.values())
        rows |= {row: row for row in padding}
        return torch.tensor(list(rows)), torch.tensor(list(rows.values()))

    def is_unchanged(self, name: str) -> bool:
        """Return whether an input's embedding has the merged size and order already."""
        same_size = self._row_counts[name] == self.size
        return same_size and torch.equal(self.rows[name], torch.arange(self.size))

    def keeps_ids(self, name: str) -> bool:
        """Return whether each of an input's tokens has the same id in the merge."""
        rows = self.rows[name]
        return bool(((rows == torch.arange(self.size)) | (rows == ABSENT)).all())

    def merged_ids(self, name: str, original_ids: list[int]) -> list[int]:
        """Translate an input's ids into merged ones. An id that has no row is dropped."""
        rows = self.rows[name]
        return [
            int(i)
            for original in original_ids
            if original != ABSENT
            for i in (rows == original).nonzero()
        ]

    def unknown_ranges(self, name: str) -> list[tuple[int, int]]:
        """Return the merged ids that an input has no row for, as half-open ranges."""
        absent = (self.rows[name] == ABSENT).nonzero().flatten().tolist()
        runs = itertools.groupby(enumerate(absent), key=lambda pair: pair[1] - pair[0])
        return [(run[0][1], run[-1][1] + 1) for run in (list(group) for _, group in runs)]


class VocabularyTensor:
    """This reads one embedding or head of any input, with its rows at their merged ids."""

    def __init__(self, vocabulary: Vocabulary, read_original: Callable[[str], Tensor]) -> None:
        self._vocabulary, self._read_original = vocabulary, read_original
        self._contested = torch.stack([rows == ABSENT for rows in {*vocabulary.rows.values()}]).any(
            0
        )
        self._means: Tensor | None = None

    def read(self, owner: str) -> Tensor:
        """Return an input's tensor, [size, ...]. A row that it lacks is the mean of the others'."""
        if self._vocabulary.is_unchanged(owner):
            return self._read_original(owner)
        rows = self._vocabulary.rows[owner]
        absent = rows == ABSENT
        merged = self._read_original(owner)[rows]
        if absent.any():
            merged[absent] = self._owners_means()[absent[self._contested]].to(merged.dtype)
        ids = self._vocabulary.ids
        for old, new in self._vocabulary.respelt[owner].items():
            merged[ids[old]] = merged[ids[new]]
        return merged

    def _owners_means(self) -> Tensor:
        """Return, for each id that an input lacks, the mean row of those that have it, or 0."""
        if self._means is None:
            total, owners = torch.zeros(()), torch.zeros(())
            for owner, all_rows in self._vocabulary.rows.items():
                rows = all_rows[self._contested]
                values = self._read_original(owner)[rows].float()
                owned = (rows != ABSENT).view(-1, *[1] * (values.ndim - 1))
                total, owners = total + values.where(owned, 0), owners + owned
            self._means = total / owners.clamp(min=1)
        return self._means
