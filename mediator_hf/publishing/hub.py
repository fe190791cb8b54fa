"""Publishes a finished folder."""

from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id


def check_can_push(repo_id: str) -> None:
    validate_repo_id(repo_id)


def push_folder(folder: Path, repo_id: str, private: bool) -> None:
    api = HfApi()
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    api.upload_folder(folder_path=folder, repo_id=repo_id)
