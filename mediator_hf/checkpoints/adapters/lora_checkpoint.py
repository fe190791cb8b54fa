"""Read a LoRA adapter as the full model that PEFT would run, one tensor at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mediator_hf.checkpoints.model.architecture import Architecture
from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.weights.full_checkpoint import (
    Group,
    InputWeights,
    check_headers,
    groups,
)
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.runtime.errors import CheckpointError
from mediator_hf.runtime.wording import some

from .keys import AdapterKey, parse_adapter_keys
from .lora import Lora
from .options import AdapterOptions


class AdapterWeights:
    """This gives the `parent`'s tensors with an adapter applied, as an `InputWeights`.

    An adapter can replace a whole tensor, replace some of its rows, and add a LoRA to it. Every
    tensor of the file is checked against the model when this is made.
    """

    def __init__(
        self,
        files: TensorFiles,
        architecture: Architecture,
        options: AdapterOptions,
        parent: InputWeights,
    ) -> None:
        self._files, self._architecture, self._model = files, architecture, architecture.model
        self._options, self._parent = options, parent
        self.rename, self.may_tie = parent.rename, parent.may_tie
        self.left_out: dict[str, Callable[[], Tensor]] = {}
        # By tensor name: its LoRA, the key of a whole copy, and its trained rows with their key.
        self._loras: dict[str, Lora] = {}
        self._whole: dict[str, str] = {}
        self._rows: dict[str, tuple[list[int], str]] = {}
        # LoRA on layers that transformers has since fused or split, by their weights' old names.
        self._former: dict[str, Lora] = {}
        self._converted: dict[str, Group] = {}
        self._sort_keys()
        self.headers = parent.headers | {
            name: files.headers[key] for name, key in self._whole.items()
        }
        for name in self._rows:
            self._check_rows(name)
        check_headers(self.headers, architecture)
        self._check_loras()
        self._group_former_layers()

    def read(self, name: str) -> Tensor:
        weight = self._underlying(name)
        if name in self._rows:
            indices, key = self._rows[name]
            added = len(self.headers[name]) - len(weight)
            weight = nn.functional.pad(weight.float(), (0, 0, 0, added)).clone()
            weight[indices] = self._files.read(key).float()
        if name in self._converted:
            changes = self._converted[name].convert(
                self._model, lambda old: torch.mm(*self._former[old].factors())
            )
            weight = weight.float() + changes[name]
        return self._loras[name].applied_to(weight) if name in self._loras else weight

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return the change from the parent as factors, or None if it has no low-rank form.

        They are shaped [rows, rank] and [rank, columns]. Each trained row adds one to the rank.
        """
        lora, shape = self._loras.get(name), self.headers[name].shape
        if not (lora or name in self._rows) or (lora and self._options.dora):
            return None
        if len(shape) != 2 or shape != self._parent.headers[name].shape:
            return None
        # PEFT saves a copy of each embedding that it adapts, usually an unchanged one.
        if name in self._whole and not torch.equal(
            self._underlying(name).float(), self._parent.read(name).float()
        ):
            return None
        pairs = [lora.factors()] if lora else []
        if name in self._rows:
            indices, key = self._rows[name]
            if 2 * len(indices) > min(shape) or len(set(indices)) < len(indices):
                return None
            chosen = torch.zeros(shape[0], len(indices))
            chosen[indices, range(len(indices))] = 1
            trained = self._files.read(key).float()
            pairs.append((chosen, trained - self._parent.read(name)[indices].float()))
        lefts, rights = zip(*pairs, strict=True)
        return torch.cat(lefts, 1), torch.cat(rights)

    @property
    def saved_layout(self) -> list[tuple[str, torch.Size, torch.dtype]]:
        """The key, the shape and the dtype of each tensor in the adapter's file."""
        return [(key, header.shape, header.dtype) for key, header in self._files.headers.items()]

    def inherits(self, name: str) -> bool:
        changes = self._loras, self._whole, self._rows, self._converted
        return not any(name in changed for changed in changes)

    def same(self, name: str, other: str) -> bool:
        if {name, other}.isdisjoint([*self._loras, *self._whole, *self._rows]):
            return self._parent.same(name, other)
        return torch.allclose(self.read(name).float(), self.read(other).float(), rtol=0, atol=1e-7)

    def _underlying(self, name: str) -> Tensor:
        """Return the tensor that any trained rows and any LoRA are applied to."""
        return (
            self._files.read(self._whole[name]) if name in self._whole else self._parent.read(name)
        )

    def _sort_keys(self) -> None:
        """Assign each tensor of the file to one of the model's, leave it out, or refuse it."""
        # PEFT loads these into the base's parameter, and so into any that is tied to it.
        shared: dict[str, str] = {}
        # It loads its modules_to_save into copies.
        copies: dict[str, str] = {}
        homeless = []
        for entry in parse_adapter_keys(self._files.headers):
            trained = self._trained_name(entry)
            name, conversion = self.rename(trained)
            # A stack of experts has its present name, even where a converter would transpose it.
            is_former = conversion and trained.endswith((".weight", ".bias"))
            if self.rename.is_spare(name) and (
                self.rename.is_tower(name) or self.rename.is_head(name)
            ):
                self._leave_out(name, entry)
            elif is_former and entry.kind == "lora" and not self._options.dora:
                self._add_lora(self._former, trained, entry, trained)
            elif is_former or name not in self._architecture.tensors:
                homeless.append(name if entry.kind == "whole" else entry.path)
            elif entry.kind == "lora":
                self._add_lora(self._loras, name, entry, trained)
            elif entry.kind == "tokens":
                self._rows[name] = (self._options.tokens_of(entry.path), entry.key)
            elif entry.kind == "whole" and self._options.saves_copy_of(name):
                copies[name] = entry.key
            else:
                shared[name] = entry.key
        if homeless := self._architecture.without_stale(homeless):
            raise CheckpointError(
                f"the adapter has tensors that match no layer of the base: {some(homeless, 2)}"
            )
        if not (self._loras or self._former or self._rows or shared or copies):
            fault = "the adapter holds no tensors"
            if self.left_out:
                fault += f" for the language model, only {some(self.left_out, 2)}"
            raise CheckpointError(fault)
        self._extend_to_tied(shared)
        if self._options.keeps_tying:
            self._extend_to_tied(copies)
        self._whole = shared | copies
        for head, embedding in self._architecture.aliases.items():
            if self.may_tie and embedding in self._rows and self._parent.same(head, embedding):
                self._rows.setdefault(head, self._rows[embedding])

    def _extend_to_tied(self, keys: dict[str, str]) -> None:
        """Where only one of two tensors that the parent ties has a key, give it to the other."""
        for pair in self._architecture.aliases.items():
            for absent, present in (pair, pair[::-1]):
                if absent not in keys and present in keys and self._parent.same(*pair):
                    keys[absent] = keys[present]

    def _trained_name(self, entry: AdapterKey) -> str:
        """Return the name that the tensor had in the model that the adapter was trained on."""
        if entry.kind in ("whole", "original"):
            return entry.path
        targeted = self._targeted_parameters(entry.path) if entry.kind == "lora" else []
        # PEFT wraps a module once for each of them in turn, so the last is the outermost.
        leaf = targeted[-1 - entry.depth] if entry.depth < len(targeted) else "weight"
        return f"{entry.path}.{leaf}"

    def _targeted_parameters(self, path: str) -> list[str]:
        """Return the names of a module's parameters that `target_parameters` lists, in order."""
        if not self._options.target_parameters:
            return []
        leaves = {target.rpartition(".")[2] for target in self._options.target_parameters}
        names = {
            self.rename(f"{path}.{leaf}")[0]: leaf
            for leaf in leaves
            if self._options.targets(f"{path}.{leaf}")
        }
        return [names[name] for name in self._architecture.tensors if name in names]

    def _leave_out(self, name: str, entry: AdapterKey) -> None:
        if entry.kind == "lora":
            name = f"{name.rpartition('.')[0]}.lora_{entry.role}"
        if entry.kind != "original":
            self.left_out[name] = partial(self._files.read, entry.key)

    def _add_lora(self, loras: dict[str, Lora], name: str, entry: AdapterKey, trained: str) -> None:
        # PEFT matches its rank and alpha patterns against whichever of the two was targeted.
        target = trained if self._options.targets(trained) else entry.path
        lora = Lora(self._files, self._options.rank_of(target), self._options.scaling(target))
        loras.setdefault(name, lora).keys[entry.role] = entry.key
        if loras is self._loras:
            layer = self._model.get_submodule(name.rpartition(".")[0])
            if self._architecture.tensors[name].ndim == 3:
                loras[name].transposed = getattr(layer, "is_transposed", False)
            elif target != trained:
                loras[name].transposed = isinstance(layer, (Conv1D, nn.Embedding))

    def _check_rows(self, name: str) -> None:
        """Check a tensor's trained rows, and lengthen its header by those of new tokens."""
        indices, key = self._rows[name]
        header, found = self.headers[name], list(self._files.headers[key].shape)
        if found != (expected := [len(indices), *header.shape[1:]]):
            raise CheckpointError(
                f"the adapter's trained tokens for {name} are {found}, but its config and the "
                f"base call for {expected}"
            )
        # New tokens need no saved embedding if every one of them was trained.
        new = {index for index in indices if index >= len(header)}
        if new and max(new) >= len(header) + len(new):
            raise CheckpointError(
                f"the adapter trains token {max(new):,}, but {name} has {len(header):,} rows; save "
                "it with save_embedding_layers=True"
            )
        self.headers[name] = header.new_empty(len(header) + len(new), *header.shape[1:])

    def _check_loras(self) -> None:
        """Refuse a LoRA on a kind of layer that we cannot adapt, or with the wrong shapes."""
        dora = self._options.dora

        def fits(name: str) -> bool:
            lora = self._loras[name]
            return lora.shapes() == lora.expected_shapes(self.headers[name].shape, dora)

        stacks = [name for name in self._loras if self.headers[name].ndim == 3]
        if not all(map(fits, stacks)):
            # Earlier releases of PEFT took every stack for inputs by outputs.
            for name in stacks:
                self._loras[name].transposed = True
        for name, lora in self._loras.items():
            module, shape = name.removesuffix(".weight"), self.headers[name].shape
            layer = self._model.get_submodule(name.rpartition(".")[0])
            is_matrix = len(shape) == 2 or (len(shape) == 3 and module == name)
            if not is_matrix or (dora and isinstance(layer, nn.Embedding)):
                raise CheckpointError(
                    f"{'DoRA' if dora else 'LoRA'} on {module} ({type(layer).__name__}) is not "
                    "supported"
                )
            if not fits(name):
                raise CheckpointError(
                    f"the adapter's tensors for {module} are {lora.shapes()}, "
                    f"but its config and the base call for {lora.expected_shapes(shape, dora)}"
                )

    def _group_former_layers(self) -> None:
        """Group the LoRAs on layers that transformers has since fused or split.

        Its converters only rearrange entries, so they convert a change as they do a weight.
        """

        def header(old: str) -> Tensor:
            lora = self._former[old]
            shapes = lora.shapes()
            shape = torch.Size([shapes.get("B", [0])[0], shapes.get("A", [0])[-1]])
            if shapes != lora.expected_shapes(shape, dora=False):
                raise CheckpointError(
                    f"the adapter's tensors for {old} are {shapes}, but its config calls for an "
                    f"A and a B of rank {lora.rank}"
                )
            return torch.empty(shape, device="meta")

        for group in groups(self._former, self.rename):
            with reading(f"the adapter's tensors for {group.name}"):
                changes = group.convert(self._model, header)
            for name, change in changes.items():
                if change.shape != self.headers[name].shape:
                    raise CheckpointError(
                        f"the adapter changes only some of the layers that transformers fuses into "
                        f"{name}; supply the full model that PEFT's merge_and_unload() makes of it"
                    )
                self._converted[name] = group
