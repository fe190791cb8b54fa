"""Read and change a merged repository's files, knowing only docs/reference/format.md."""

import hashlib
import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def content_id(tensors):
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(f"{key} {list(tensors[key].shape)}\n".encode())
        digest.update(tensors[key].flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def specs_by_tensor(config, record):
    """Return the spec of an expert's delta for each of the config's tensors, or None."""
    specs = [None] * len(config["tensor_names"])
    for spec, runs in record["deltas"].items():
        for ends in (run.split("-") for run in runs.split()):
            for index in range(int(ends[0]), int(ends[-1]) + 1):
                specs[index] = spec
    return specs


def tensors_by_spec(specs):
    return {
        spec: " ".join(str(index) for index, other in enumerate(specs) if other == spec)
        for spec in filter(None, specs)
    }


def expert_file(folder, name):
    [record] = (record for record in read_config(folder)["experts"] if record["name"] == name)
    return folder / f"expert-{record['id']}.safetensors"


def read_tensors(folder):
    """Return every tensor, as backbone.NAME, experts.POSITION.T.FIELD or router.FIELD."""
    files = [("", path) for path in sorted(folder.glob("model*.safetensors"))]
    files.append(("router.", folder / "router.safetensors"))
    for position, record in enumerate(read_config(folder)["experts"]):
        files.append((f"experts.{position}.", folder / f"expert-{record['id']}.safetensors"))
    shards = [(prefix, load_file(path)) for prefix, path in files if path.exists()]
    return {prefix + key: tensor for prefix, shard in shards for key, tensor in shard.items()}


def edited(source, folder, edit):
    """Return a copy of a repository after `edit(config, tensors)`, without checksums.

    During the edit, each expert's `deltas` is a list with an entry for each tensor.
    """
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "checksums*"))
    config, tensors = read_config(source), read_tensors(source)
    records = list(config["experts"])
    for record in records:
        record["deltas"] = specs_by_tensor(config, record)
    edit(config, tensors)

    def take(prefix):
        return {k.removeprefix(prefix): tensors.pop(k) for k in [*tensors] if k.startswith(prefix)}

    for position, record in enumerate(records):
        deltas = take(f"experts.{position}.")
        record["id"] = content_id(deltas)
        if record.get("deltas"):
            record["deltas"] = tensors_by_spec(record["deltas"])
        if deltas:
            save_file(deltas, folder / f"expert-{record['id']}.safetensors")
    if router := take("router."):
        save_file(router, folder / "router.safetensors")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
