"""Publishes a finished folder on the Hub, in one commit."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from mediator_hf import runtime
from mediator_hf.runtime.errors import MediatorError, OptionError, OutputError
from mediator_hf.runtime.loading import CARD, SIDE_FILES

from .card import named
from .licences import ENCODER_NOTICE
from .report import REPORT_FILE

WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
USUAL_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "additional_chat_templates/*",
)
# Shipped code that earlier releases had. Add the old name whenever a runtime file loses it.
RETIRED_CODE = frozenset({
    "cached_route.py", "call_inputs.py", "config_checks.py", "delta.py", "delta_factors.py",
    "delta_grid.py", "delta_int4.py", "delta_sparse.py", "delta_whole.py", "early_exit.py",
    "framing.py", "int4_kernel.py", "repository.py", "router.py", "router_gaussian.py",
    "router_mlp.py", "steered_modules.py", "steering.py", "stopping.py", "terms.py",
})  # fmt: skip


def retired_code(names: Iterable[str]) -> set[str]:
    """An earlier release's files among `names`. A few alone, such as router.py, are the owner's."""
    found = set(names) & RETIRED_CODE
    return found if 2 * len(found) > len(RETIRED_CODE) else set()


@contextmanager
def hub_errors(action: str, advice: str = "") -> Iterator[None]:
    """The client's errors share no base class, and its HTTP library changes between releases."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "server_message", None) or str(error) or type(error).__name__
        if isinstance(error, MediatorError) and not advice:
            raise
        message = f"cannot {action}: {' '.join(cause.split()).rstrip('.')}"
        raise OutputError(f"{message}. {advice}" if advice else message) from error


def check_login(repo_id: str) -> str:
    """Check that this login may write there, and return the name with its owner."""
    if get_token() is None:
        raise OutputError("publishing needs a Hub login; run `hf auth login` or set HF_TOKEN")
    with hub_errors("check the Hub login"):
        try:
            user = HfApi().whoami()
        except HfHubHTTPError as error:
            if error.response.status_code == HTTPStatus.UNAUTHORIZED:
                raise OutputError("the Hub refuses your token; run `hf auth login`") from error
            # This call has a strict rate limit, which says nothing about the push.
            return repo_id
    owner, _, name = repo_id.rpartition("/")
    owners = [user["name"], *(organisation["name"] for organisation in user.get("orgs", []))]
    role = user.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise OutputError("your Hub token is read-only; log in with one that can write")
    # A fine-grained token may write to organisations that it cannot list.
    if role == "write" and owner and owner.lower() not in map(str.lower, owners):
        raise OutputError(f"cannot publish {repo_id}: you can write to {', '.join(owners)}")
    return f"{owner or user['name']}/{name}"


def _replaceable_files(repo_id: str, private: bool) -> list[str]:
    """The files that the repository has now. It must be new, without a model, or a merge."""
    try:
        info = HfApi().model_info(repo_id)
    except HfHubHTTPError as error:
        if error.response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.UNAUTHORIZED):
            return []
        raise
    files = [sibling.rfilename for sibling in info.siblings or []]
    if private and info.private is False:
        raise OutputError(f"{repo_id} exists and is public; make it private or choose another name")
    if {"config.json", "adapter_config.json"} & set(files) and REPORT_FILE not in files:
        raise OutputError(f"{repo_id} holds a model that is not a merge; choose another name")
    return files


def check_can_push(repo_id: str, private: bool = False) -> None:
    """Refuse, before any work, a push that is sure to fail or would replace another model."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise OptionError(
            f"{repo_id!r} is not a repository name: write OWNER/NAME in letters, digits, -, _ or ."
        ) from None
    repo_id = check_login(repo_id)
    with hub_errors(f"look up {repo_id}"):
        _replaceable_files(repo_id, private)


def _is_written_by_merges(name: str) -> bool:
    package = Path(runtime.__file__).parents[1]
    code = [*package.glob("runtime/*.py"), *package.glob("baselines/modeling_*.py")]
    # A licence, or a name that only fits a wide pattern such as *.model, may be the owner's.
    exact = [own for own in SIDE_FILES if "*" not in own]
    patterns = (
        *WEIGHT_FILES,
        *exact,
        ENCODER_NOTICE,
        *USUAL_TOKENIZER_FILES,
        *(file.name for file in code),
    )
    # fnmatch alone lets * reach into the owner's folders.
    return any(fnmatch(name, own) and name.count("/") == own.count("/") for own in patterns)


def push_folder(folder: Path, repo_id: str, private: bool) -> None:
    """Upload `folder`, and delete what only an earlier merge had. Other files stay."""
    advice = f"The merged model is intact in {folder}; `hf upload` can publish it later."
    files = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    with hub_errors(f"publish {repo_id}", advice):
        api = HfApi()
        # None leaves the choice to the owner's default, which may be private.
        repo_id = api.create_repo(repo_id, private=private or None, exist_ok=True).repo_id
        present = _replaceable_files(repo_id, private)
        earlier = {*filter(_is_written_by_merges, present), *retired_code(present)}
        stale = map(CommitOperationDelete, sorted(earlier - files.keys()))
        card = named(files[CARD].read_text(encoding="utf-8"), repo_id).encode()
        new = [CommitOperationAdd(name, card if name == CARD else p) for name, p in files.items()]
        api.create_commit(repo_id, [*stale, *new], commit_message="Upload the merged model")
