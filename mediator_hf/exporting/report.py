"""Report what an export wrote, and what it lost."""

from dataclasses import dataclass, field

from tabulate import tabulate


@dataclass
class AdapterReport:
    """The size of one expert's adapter, and how far it is from the expert.

    Attributes:
        truncated: The names of the tensors whose deltas were cut to a lower rank.
        omitted: The names of the tensors whose deltas were left out.
        kl: The KL a token from the routed expert to the adapter, or None if it was not measured.
        centre_kl: The same to the centre with no adapter, for comparison.
        rank: The highest rank among the adapter's matrices.
        quantization_kl: What quantising the centre and the adapter adds, as llama.cpp measures it.
    """

    bytes: int
    truncated: list[str]
    omitted: list[str]
    kl: float | None = None
    centre_kl: float | None = None
    rank: int = 0
    quantization_kl: float | None = None

    def cells(self) -> dict[str, str]:
        """Return this adapter's row of the report's table, by column."""
        unmeasured = "not measured" if self.omitted else "exact"
        cells = {
            "MB": f"{self.bytes / 1e6:,.2f}",
            "rank": str(self.rank),
            "truncated": str(len(self.truncated)),
            "omitted": str(len(self.omitted)),
            "KL a token": unmeasured if self.kl is None else f"{self.kl:.2g}",
            "without adapter": "-" if self.kl is None else f"{self.centre_kl:.2g}",
        }
        if self.quantization_kl is not None:
            cells["KL of quantising"] = f"{self.quantization_kl:.2g}"
        return cells


@dataclass
class ExportReport:
    """What `export` returns. Its `str` is the summary that the command prints.

    Attributes:
        contents: What the weights are, such as "The expert math".
        bytes: The size of the stock checkpoint's weights, or of the GGUF file.
        adapters: Each expert's report, if the format has adapters.
    """

    contents: str
    bytes: int
    adapters: dict[str, AdapterReport] = field(default_factory=dict)
    written_as: str = "a stock checkpoint"
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        summary = f"{self.contents}, as {self.written_as}: {self.bytes / 1e6:,.1f} MB."
        rows = [{"adapter": name} | adapter.cells() for name, adapter in self.adapters.items()]
        table = tabulate(rows, "keys", disable_numparse=True)
        return "\n\n".join(filter(None, [summary, table, "\n".join(self.notes)]))
