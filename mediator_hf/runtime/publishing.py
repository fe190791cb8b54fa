"""What every push of a merge must do: keep restricted weights private, and replace an older one."""

import inspect
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from .checksums import CHECKSUMS, read_checksums
from .errors import OutputError, RepositoryError
from .loading import INDEX, PICTURES, REPORT, SHARDS, WEIGHTS


def restrictions(api: HfApi, inputs: Mapping[str, str]) -> list[str]:
    """Return a clause for each of the `inputs`, Hub ids by name, that is private or gated."""
    found = dict.fromkeys(inputs.values(), "private")
    for hub_id in found:
        with suppress(RepositoryNotFoundError):
            info = api.model_info(hub_id)
            found[hub_id] = "private" if info.private else "gated" if info.gated else ""
    return [
        f"{name} ({hub_id}) is {found[hub_id]}" for name, hub_id in inputs.items() if found[hub_id]
    ]


def credited_inputs(folder: Path | None) -> dict[str, str]:
    """Return the Hub ids, by name, of the models whose weights the merge in `folder` holds."""
    if folder is None or not (folder / REPORT).exists():
        return {}
    report = json.loads((folder / REPORT).read_bytes())
    sources = {entry["name"]: entry.get("source") for entry in (report["base"], *report["experts"])}
    sources["the router's encoder"] = ((report.get("router") or {}).get("encoder") or {}).get(
        "source"
    )
    return {name: source.partition("@")[0] for name, source in sources.items() if source}


def check_stays_private(
    folder: Path | None, repo_id: str, private: bool | None, token: Any, advice: str
) -> None:
    """Refuse to publish the merge in `folder` if one of its inputs is private or gated."""
    api = HfApi(token=token)
    if not (restricted := restrictions(api, credited_inputs(folder))):
        return
    full_id = repo_id if "/" in repo_id else f"{api.whoami()['name']}/{repo_id}"
    # private=True does nothing to a repository that exists.
    with suppress(RepositoryNotFoundError):
        private = api.model_info(full_id).private
    if not private:
        raise OutputError(f"{' and '.join(restricted)}, but {repo_id} would be public. {advice}")


def coming_push(model: Any) -> tuple[str, Any] | None:
    """Return the repository and token of a Trainer or pipeline that is saving `model` to push it.

    Each uploads the folder itself and tells the model nothing, so only the stack shows it.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (function := frame.f_code.co_name) not in ("save_model", "push_to_hub"):
            continue
        caller: Any = (variables := frame.f_locals).get("self")
        if function == "save_model" and getattr(caller, "hub_model_id", None):
            return caller.hub_model_id, caller.args.hub_token
        if "repo_id" in variables and getattr(caller, "model", None) is model:
            return variables["repo_id"], variables.get("token")
    return None


def earlier_files(api: HfApi, repo_id: str, revision: str | None, whole: bool) -> set[str]:
    """Return an earlier save's weights, and with `whole` also its other files."""
    info = api.model_info(repo_id, revision=revision)
    present = {sibling.rfilename for sibling in info.siblings or ()}
    found = {name for name in present if name in (WEIGHTS, INDEX) or fnmatchcase(name, SHARDS)}
    if whole and REPORT in present:
        found |= present & {*PICTURES}
    if whole and CHECKSUMS in present:
        listing = Path(api.hf_hub_download(repo_id, CHECKSUMS, revision=info.sha))
        with suppress(RepositoryError):
            found |= present & read_checksums(listing.parent).keys()
    return found


def upload(
    folder: Path, names: Collection[str], repo_id: str, token: Any = None, **options: Any
) -> Any:
    """Add the files `names`, and delete those that only an earlier save had, in one commit."""
    api, revision = HfApi(token=token), options.get("revision")
    if revision and not revision.startswith("refs/pr") and not options.get("create_pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    stale = earlier_files(api, repo_id, revision, whole=REPORT in names) - {*names}
    operations: list[Any] = [*map(CommitOperationDelete, sorted(stale))]
    operations += [CommitOperationAdd(name, folder / name) for name in sorted(names)]
    options["commit_message"] = options.get("commit_message") or "Upload the merged model"
    return api.create_commit(repo_id, operations, **options)
