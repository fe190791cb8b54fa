"""Write the centre and the adapters as GGUF files, through llama.cpp's converters."""

import importlib.util
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from mediator_hf.exporting import llama_cpp
from mediator_hf.runtime.errors import OptionError, OutputError
from mediator_hf.validation import choice

from .engine_adapters import EngineAdapters
from .manifest import GGUF_MODEL, Manifest
from .report import ExportReport
from .stock import write_stock

MODEL_CONVERTER, ADAPTER_CONVERTER = "convert_hf_to_gguf.py", "convert_lora_to_gguf.py"
FLOAT_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
# llama-perplexity scores the second half of each window.
WINDOW = 64
# The converter refuses a tokenizer whose way of splitting words it has not seen. Our server gives
# llama.cpp token ids, so any way will do.
WITH_ANY_TOKENIZER = """
import os, sys
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
import convert_hf_to_gguf as converter
for kind in converter.ModelBase.__subclasses__():
    kind.get_vocab_base_pre = lambda self, tokenizer: "default"
converter.main()
"""


def check_tools(quantization: str | None) -> None:
    """Raise OptionError unless every library and program that the export will need is there."""
    if not all(map(importlib.util.find_spec, ("gguf", "sentencepiece"))):
        raise OptionError("GGUF needs the `gguf` extra: in the clone, pip install '.[gguf]'")
    for name in (MODEL_CONVERTER, ADAPTER_CONVERTER):
        llama_cpp.find(name)
    if quantization is not None:
        llama_cpp.find("llama-perplexity")
        if quantization.upper() not in (types := llama_cpp.quantization_types()):
            raise OptionError(f"quantization: {choice(quantization, types)}")


def write_gguf(
    adapters: EngineAdapters,
    folder: Path,
    save_tokenizer: Callable[[Path], None],
    quantization: str | None,
) -> ExportReport:
    """Write an export for llama.cpp into `folder`.

    The unquantised files are made in a work folder, and then moved or quantised.
    """
    model, work = adapters.model, folder / "work"
    manifest = Manifest(engine="llama.cpp", adapters=[*adapters.changing], probes=[])
    stock, plain = work / "stock", work / GGUF_MODEL
    # llama.cpp would take an adapter of a tied embedding for one of the head too, and abort.
    untie = any(adapter.changes_tied for adapter in adapters.changing.values())
    write_stock(model, None, stock, untie)
    save_tokenizer(stock)
    notes = _convert_model(stock, FLOAT_TYPES[model.dtype], plain)
    manifest.probes = _write_adapters(adapters, manifest, stock, folder, quantization is not None)
    manifest.write(folder)

    shutil.rmtree(stock)
    if quantization:
        llama_cpp.output_of("llama-quantize", plain, folder / GGUF_MODEL, quantization.upper())
    else:
        plain.rename(folder / GGUF_MODEL)
    sizes = {name: manifest.adapter(folder, name).stat().st_size for name in manifest.adapters}
    report = adapters.report((folder / GGUF_MODEL).stat().st_size, sizes)
    report.notes += notes
    report.written_as = f"GGUF in {(quantization or FLOAT_TYPES[model.dtype]).upper()}"
    if quantization:
        for name, entry in report.adapters.items():
            rows = adapters.tokenizer.batch_decode(adapters.experts[name].text.tolist())
            entry.quantization_kl = _divergence(manifest, name, "\n".join(rows), work, folder)
    shutil.rmtree(work)
    return report


def _write_adapters(
    adapters: EngineAdapters, manifest: Manifest, stock: Path, folder: Path, quantize: bool
) -> list[str]:
    """Write the adapters and their probes into `folder`, and return the kinds of the probes.

    With `quantize`, unquantised copies go beside the centre's checkpoint `stock`, to measure by.
    """
    from .gguf_adapters import GgufAdapter

    work = stock.parent
    dtype = "float32" if adapters.model.dtype == torch.float32 else "float16"
    probes: dict[str, GgufAdapter] = {}
    for name, adapter in adapters.changing.items():
        peft, file = work / "peft" / name, work / "converted.gguf"
        # The converter transposes the factors as it does the model's weights.
        adapter.save(peft, as_stored=True)
        flags = ("--outtype", "f32", "--base", stock, "--outfile", file)
        llama_cpp.output_of(ADAPTER_CONVERTER, peft, *flags)
        shutil.rmtree(peft)
        converted = GgufAdapter.read(file)
        if len(converted.factors) < len(adapter.factors):
            raise OutputError(f"llama.cpp's {ADAPTER_CONVERTER} left out matrices of {name}")
        converted.write(manifest.adapter(folder, name), dtype, quantize)
        if quantize:
            converted.write(manifest.adapter(work, name), dtype)
        for kind, factors in converted.probes().items():
            probes.setdefault(kind, GgufAdapter(converted.architecture, {})).factors |= factors
    for kind, probe in probes.items():
        probe.write(manifest.probe(folder, kind), dtype)
    return sorted(probes)


def _convert_model(stock: Path, float_type: str, out: Path) -> list[str]:
    """Convert a stock checkpoint to the GGUF file `out`, and return notes for the report."""
    arguments = (stock, "--outtype", float_type, "--model-name", "centre", "--outfile", out)
    try:
        llama_cpp.output_of(MODEL_CONVERTER, *arguments)
    except OutputError as error:
        if "pre-tokenizer was not recognized" not in str(error):
            raise
        llama_cpp.output_of(MODEL_CONVERTER, *arguments, runner=WITH_ANY_TOKENIZER)
        return ["llama.cpp does not know this tokenizer. Use the files through `mediator serve`."]
    return []


def _divergence(manifest: Manifest, expert: str, text: str, plain: Path, quantized: Path) -> float:
    """Return the KL a token on `text` from an expert in `plain` to the same in `quantized`.

    llama.cpp itself measures it, so the figure includes its kernels' rounding.
    """
    (plain / "text").write_text(text, encoding="utf-8")

    def score(folder: Path, *flags: object) -> str:
        if expert in manifest.adapters:
            flags += ("--lora", llama_cpp.listed([manifest.adapter(folder, expert)]))
        flags += ("--ctx-size", WINDOW, "--kl-divergence-base", plain / "logits")
        return llama_cpp.output_of("llama-perplexity", "--model", folder / GGUF_MODEL, *flags)

    score(plain, "--file", plain / "text")
    if not (found := re.search(r"Mean\s+KLD:\s*(-?[\d.]+)", score(quantized, "--kl-divergence"))):
        raise OutputError(f"llama.cpp's llama-perplexity could not score {expert}")
    return max(0.0, float(found[1]))
