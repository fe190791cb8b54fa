"""What an export wrote, and what it lost."""

from dataclasses import dataclass, field

from tabulate import tabulate


@dataclass
class AdapterReport:
    """`kl` and `centre_kl` are per token from the routed expert, and None for an exact adapter.

    `quantization_kl` is what quantising the centre and the adapter adds, as llama.cpp measures it.
    """

    bytes: int
    truncated: list[str]
    omitted: list[str]
    kl: float | None = None
    centre_kl: float | None = None
    rank: int = 0
    quantization_kl: float | None = None

    def cells(self) -> dict[str, str]:
        exact, quantized = self.kl is None, self.quantization_kl is not None
        return {
            "MB": f"{self.bytes / 1e6:,.2f}",
            "rank": str(self.rank),
            "truncated": str(len(self.truncated)),
            "omitted": str(len(self.omitted)),
            "KL a token": "exact" if exact else f"{self.kl:.2g}",
            "without adapter": "-" if exact else f"{self.centre_kl:.2g}",
        } | ({"KL of quantising": f"{self.quantization_kl:.2g}"} if quantized else {})


@dataclass
class ExportReport:
    """`bytes` is the size of the stock checkpoint's weights, or of the GGUF file."""

    contents: str
    bytes: int
    adapters: dict[str, AdapterReport] = field(default_factory=dict)
    written_as: str = "a stock checkpoint"
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        summary = f"{self.contents}, as {self.written_as}: {self.bytes / 1e6:,.1f} MB."
        rows = [{"adapter": name} | own.cells() for name, own in self.adapters.items()]
        table = tabulate(rows, "keys", disable_numparse=True)
        return "\n\n".join(filter(None, [summary, table, "\n".join(self.notes)]))
