"""Publish a finished folder on the Hub, in one commit."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id

from mediator_hf.repository.code import earlier_code, start_of
from mediator_hf.repository.report.card import named
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.storage.checksums import (
    checksums_file,
    content_checksum,
    read_checksums,
)
from mediator_hf.repository.storage.ownership import MERGE_FILES, WEIGHT_SUFFIXES, matches
from mediator_hf.runtime.errors import MediatorError, OptionError, OutputError
from mediator_hf.runtime.files import CARD, CHECKSUMS, REPORT, read_json
from mediator_hf.runtime.publishing import listed_files, restrictions
from mediator_hf.runtime.wording import some

# Seconds to wait before each further attempt at a push.
RETRY_PAUSES = (1, 3, 10, 30)
# The Hub counts requests in windows of this many seconds.
RATE_LIMIT_WINDOW = 300
PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


@contextmanager
def hub_errors(action: str, advice: str = "") -> Iterator[None]:
    """Report any failure of `action` as an OutputError. The client's errors share no base class."""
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
    """Return the files that the repository has now. It must be new, without a model, or a merge."""
    try:
        info = HfApi().model_info(repo_id)
    except HfHubHTTPError as error:
        if error.response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.UNAUTHORIZED):
            return []
        raise
    files = [sibling.rfilename for sibling in info.siblings or []]
    if private and info.private is False:
        raise OutputError(f"{repo_id} exists and is public; make it private or choose another name")
    if {"config.json", "adapter_config.json"} & set(files) and REPORT not in files:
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
        retrying(lambda: _replaceable_files(repo_id, private))


def published_inputs(repo_id: str) -> set[str]:
    """Return the Hub ids of the inputs that a merge on the Hub holds already."""
    with hub_errors(f"look up {repo_id}"):
        repo_id = check_login(repo_id)
        if REPORT not in retrying(lambda: _replaceable_files(repo_id, private=False)):
            return set()
        saved = read_json(Path(retrying(lambda: HfApi().hf_hub_download(repo_id, REPORT))))
        return {*filter(None, Report.model_validate(saved).hub_ids.values())}


def must_stay_private(repo_id: str, inputs: Mapping[str, str | None]) -> bool:
    """Return whether an input is private or gated. If so, refuse a public or new `repo_id`.

    The `inputs` are Hub ids by name, with None for a local one.
    """
    ids = {name: hub_id for name, hub_id in inputs.items() if hub_id}
    with hub_errors(f"find out whether {some(ids.values(), 8)} may be published"):
        # Each is retried alone, since a thousand may never fit in one window of the rate limit.
        restricted = restrictions(lambda hub_id: retrying(lambda: HfApi().model_info(hub_id)), ids)
    if not restricted:
        return False
    with hub_errors(f"look up {repo_id}"), suppress(RepositoryNotFoundError):
        if retrying(lambda: HfApi().model_info(check_login(repo_id))).private:
            return True
    raise OutputError(
        f"{some(restricted)}, but {repo_id} would be public; pass --private, or "
        "--allow-private-inputs if you may publish those weights"
    )


def _may_pass(error: BaseException) -> bool:
    """Return whether trying again may help. A lost connection has a class for each transport."""
    if isinstance(error, HfHubHTTPError):
        status = error.response.status_code
        return status in PASSING_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    if isinstance(error, MediatorError | ValueError | FileNotFoundError | PermissionError):
        return False
    return error.__cause__ is None or _may_pass(error.__cause__)


def _rate_limit_wait(error: BaseException | None) -> int:
    """Return the seconds until the rate limit behind `error` ends, or 0 if it has another cause."""
    if not isinstance(error, HfHubHTTPError):
        return _rate_limit_wait(error.__cause__) if error else 0
    if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return 0
    headers = error.response.headers
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds + 1
    asked = headers.get("Retry-After", "")
    return int(asked) + 1 if asked.isdigit() else RATE_LIMIT_WINDOW


def retrying(attempt: Callable[[], Result]) -> Result:
    """Call `attempt` until it works. The client retries a transfer, but no look-up or commit."""
    for pause in RETRY_PAUSES:
        try:
            return attempt()
        except Exception as error:
            if not _may_pass(error):
                raise
            seconds = max(pause, _rate_limit_wait(error))
        logger.warning("The Hub is busy or out of reach. Trying again in %d s.", seconds)
        time.sleep(seconds)
    return attempt()


def _earlier_files(repo_id: str, present: list[str]) -> set[str]:
    """Return which of the repository's `present` files an earlier merge put there."""

    def download(name: str) -> Path:
        return Path(HfApi().hf_hub_download(repo_id, name))

    listed = listed_files(download(CHECKSUMS)) if CHECKSUMS in present else set()
    # Checksums list all the code, so only a repository without them has its imports followed.
    code = earlier_code(present, listed, lambda name: "" if listed else start_of(download(name)))
    return {name for name in present if name in listed or matches(name, MERGE_FILES)} | code


def _uploads(folder: Path, repo_id: str) -> dict[str, Path | bytes]:
    paths = filter(Path.is_file, sorted(folder.rglob("*")))
    files: dict[str, Path | bytes] = {path.relative_to(folder).as_posix(): path for path in paths}
    files[CARD] = card = named((folder / CARD).read_text(encoding="utf-8"), repo_id).encode()
    if checksums := read_checksums(folder):
        files[CHECKSUMS] = checksums_file(checksums | {CARD: content_checksum(card)})
    return files


def _unchanged_files(folder: Path, repo_id: str) -> set[str]:
    """Return the large files that the repository has already, as the folder's checksums show."""
    checksums, info = read_checksums(folder), HfApi().model_info(repo_id, files_metadata=True)
    hashes = {file.rfilename: file.lfs.sha256 for file in info.siblings or [] if file.lfs}
    weights = (name for name in checksums if name.endswith(WEIGHT_SUFFIXES))
    return {name for name in weights if hashes.get(name) == checksums[name]["sha256"]}


def push_folder(folder: Path, repo_id: str, private: bool) -> None:
    """Upload what is new in `folder`, and delete what only an earlier merge had."""
    additions: dict[str, CommitOperationAdd] = {}

    # The Hub keeps the large files of an attempt that failed, and does not ask for them again.
    def attempt() -> None:
        api = HfApi()
        # None leaves the choice to the owner's default, which may be private.
        full_id = api.create_repo(repo_id, private=private or None, exist_ok=True).repo_id
        # Looked up each time, since a commit may have landed even though its reply was lost.
        earlier = _earlier_files(full_id, _replaceable_files(full_id, private))
        uploads = _uploads(folder, full_id)
        unchanged = _unchanged_files(folder, full_id) if earlier else set()
        for name, content in uploads.items():
            if name not in additions and name not in unchanged:  # making one hashes its file
                additions[name] = CommitOperationAdd(name, content)
        stale = map(CommitOperationDelete, sorted(earlier - uploads.keys()))
        operations: list[CommitOperationAdd | CommitOperationDelete] = [*stale, *additions.values()]
        api.create_commit(full_id, operations, commit_message="Upload the merged model")

    advice = f"The merged model is intact in {folder}; `hf upload` can publish it later."
    with hub_errors(f"publish {repo_id}", advice):
        retrying(attempt)
