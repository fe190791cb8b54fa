"""Writes the centre and adapters as GGUF files, through llama.cpp's own converters."""

import importlib.util
import re
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
    """The unquantised files are made in a folder of their own, and then moved or quantised."""
    from .gguf_adapters import GgufAdapter

    model, work = adapters.model, folder / "work"
    manifest = Manifest(engine="llama.cpp", adapters=[*adapters.changing], probes=[])
    stock, plain = work / "stock", work / GGUF_MODEL
    # llama.cpp would take an adapter of a tied embedding for one of the head too, and abort.
    write_stock(model, (), stock, any(own.changes_tied for own in adapters.changing.values()))
    save_tokenizer(stock)
    notes = _convert_model(stock, FLOAT_TYPES[model.dtype], plain)

    dtype = "float32" if model.dtype == torch.float32 else "float16"
    probes: dict[str, Any] = defaultdict(dict)
    for name, adapter in adapters.changing.items():
        peft, converted = work / "peft" / name, work / "converted.gguf"
        # The converter transposes them as it does the model's weights.
        adapter.save(peft, as_stored=True)
        flags = ("--outtype", "f32", "--base", stock, "--outfile", converted)
        llama_cpp.output_of(ADAPTER_CONVERTER, peft, *flags)
        own = GgufAdapter.read(converted)
        if len(own.factors) < len(adapter.factors):
            raise OutputError(f"llama.cpp's {ADAPTER_CONVERTER} left out matrices of {name}")
        own.write(manifest.adapter(folder, name), dtype, quantize=quantization is not None)
        if quantization:
            own.write(manifest.adapter(work, name), dtype)
        for kind, factors in own.probes().items():
            probes[kind] |= factors
        shutil.rmtree(peft)
    for kind, factors in probes.items():
        GgufAdapter(own.architecture, factors).write(manifest.probe(folder, kind), dtype)
    manifest.probes = sorted(probes)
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
    for name, entry in report.adapters.items() if quantization else ():
        text = "\n".join(adapters.tokenizer.batch_decode(adapters.experts[name].text.tolist()))
        entry.quantization_kl = _divergence(manifest, name, text, work, folder)
    shutil.rmtree(work)
    return report


def _convert_model(stock: Path, float_type: str, out: Path) -> list[str]:
    """Returns notes for the report."""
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
    """KL a token, in llama.cpp itself, from the expert in one folder to that in the other."""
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
