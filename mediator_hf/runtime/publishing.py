"""Push a merge to the Hub, where it replaces an older one, and keep restricted weights private."""

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError
from transformers.dynamic_module_utils import get_relative_imports

from .errors import OutputError, RepositoryError
from .files import CHECKSUMS, CONFIG, DESCRIPTION_FILES, ENTRY, REPORT, WEIGHT_FILES, read_json
from .wording import some


def restrictions(model_info: Callable[[str], Any], inputs: Mapping[str, str]) -> list[str]:
    """Return a clause for each of the `inputs`, Hub ids by name, that is private or gated."""
    found = dict.fromkeys(inputs.values(), "private")
    for hub_id in found:
        with suppress(RepositoryNotFoundError):
            info = model_info(hub_id)
            found[hub_id] = "private" if info.private else "gated" if info.gated else ""
    return [
        f"{name} ({hub_id}) is {found[hub_id]}" for name, hub_id in inputs.items() if found[hub_id]
    ]


def check_stays_private(
    source: Path | None, repo_id: str, private: bool | None, token: Any, advice: str
) -> None:
    """Refuse to publish the merge in `source` if its report names a private or gated input."""
    if source is None or not (source / REPORT).exists():
        return
    report, api = read_json(source / REPORT), HfApi(token=token)
    entries = {entry["name"]: entry for entry in (report["base"], *report["experts"])}
    entries["the router's encoder"] = (report.get("router") or {}).get("encoder") or {}
    inputs = {
        n: entry["source"].partition("@")[0] for n, entry in entries.items() if entry.get("source")
    }
    if not (restricted := restrictions(api.model_info, inputs)):
        return
    full_id = repo_id if "/" in repo_id else f"{api.whoami()['name']}/{repo_id}"
    # private=True does nothing to a repository that exists.
    with suppress(RepositoryNotFoundError):
        private = api.model_info(full_id).private
    if not private:
        raise OutputError(f"{some(restricted)}, but {repo_id} would be public. {advice}")


def create_repository(source: Path | None, repo_id: str, token: Any, **options: Any) -> str:
    """Make sure of a repository that the merge in `source` may go to, and return its full name."""
    advice = (
        "Push to a private repository, or pass allow_private_inputs=True if you may publish "
        "those weights."
    )
    check_stays_private(source, repo_id, options.get("private"), token, advice)
    # It refuses an unknown option, so a misspelt `private` publishes nothing.
    return HfApi(token=token).create_repo(repo_id, exist_ok=True, **options).repo_id


def check_coming_push(model: Any) -> Any:
    """Stop a Trainer or a pipeline that is saving `model` in order to publish restricted weights.

    Each uploads the folder itself and tells the model nothing, so only the stack shows it.
    Return the Trainer or the pipeline, if one is about to push.
    """
    advice = "Nothing was uploaded. Let a Trainer or a pipeline push only to a private one."
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (function := frame.f_code.co_name) not in ("save_model", "push_to_hub"):
            continue
        variables = frame.f_locals
        caller: Any = variables.get("self")
        if function == "save_model" and getattr(caller, "hub_model_id", None):
            repo_id, token = caller.hub_model_id, caller.args.hub_token
        elif "repo_id" in variables and getattr(caller, "model", None) is model:
            repo_id, token = variables["repo_id"], variables.get("token")
        else:
            continue
        check_stays_private(model.source_folder, repo_id, None, token, advice)
        return caller
    return None


def listed_files(checksums: Path) -> set[str]:
    """Return the names in a checksums.json, and its own, if mediator-hf wrote it."""
    with suppress(RepositoryError, KeyError, TypeError):
        if (listing := read_json(checksums))["written_by"] == "mediator-hf":
            return {*listing["files"], CHECKSUMS}
    return set()


def earlier_files(present: Collection[str], path_of: Callable[[str], Any], whole: bool) -> set[str]:
    """Return the weights and code that an earlier save left among the `present` files.

    With `whole`, add its side files. `path_of(name)` gives the place of a file on this machine.
    """
    found = {name for name in present for pattern in WEIGHT_FILES if fnmatchcase(name, pattern)}
    if ENTRY in present and REPORT in present:
        found |= {f"{module}.py" for module in get_relative_imports(path_of(ENTRY))}
    listed = listed_files(Path(path_of(CHECKSUMS))) if CHECKSUMS in present else set()
    found |= {*listed, *DESCRIPTION_FILES} if whole and REPORT in present else listed & {CHECKSUMS}
    return found.intersection(present)


def upload(
    folder: Path, names: Collection[str], repo_id: str, token: Any = None, **options: Any
) -> Any:
    """Add the files `names`, and delete those that only an earlier save had, in one commit."""
    api, revision = HfApi(token=token), options.get("revision")
    if revision and not revision.startswith("refs/pr") and not options.get("create_pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    operations: list[Any] = [CommitOperationAdd(name, folder / name) for name in sorted({*names})]
    # An adapter, which has no config.json, joins what the repository holds.
    if CONFIG in names:
        info = api.model_info(repo_id, revision=revision)
        present = {sibling.rfilename for sibling in info.siblings or ()}
        download = partial(api.hf_hub_download, repo_id, revision=info.sha)
        stale = earlier_files(present, download, whole=REPORT in names) - {*names}
        operations += map(CommitOperationDelete, sorted(stale))
    options["commit_message"] = options.get("commit_message") or "Upload the merged model"
    return api.create_commit(repo_id, operations, **options)
