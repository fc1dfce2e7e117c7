"""An adapter's files, in a folder or on the Hub."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import CommitOperationAdd, HfApi, get_token, hf_hub_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..cache import digest

# A complete save waits here while its files move into place, so that a kill in between loses nothing.
PENDING = ".pending"
README = "README.md"


def find_file(source: str, name: str, revision: str | None = None) -> Path:
    """`source` is a folder, a Hub id, or `id@revision`."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        for path in (folder / PENDING / name, folder / name):
            if path.is_file():
                return path
        raise FileNotFoundError(f"{source!r} is not an adapter: it has no {name}.")
    repo_id, _, named_revision = source.partition("@")
    try:
        return Path(hf_hub_download(repo_id, name, revision=named_revision or revision))
    except HFValidationError as error:
        raise FileNotFoundError(f"There is no adapter folder {source!r}.") from error
    except Exception as error:  # the Hub client and its HTTP library each raise their own kinds
        raise FileNotFoundError(
            f"{source!r} is not a folder here, and its {name} did not come from the Hub: {error}"
        ) from error


def check_writable(folder: str | os.PathLike[str]) -> None:
    """Fail now, not after the work whose result goes there."""
    path = Path(folder).expanduser().absolute()
    existing = next(parent for parent in (path, *path.parents) if parent.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise OSError(f"Cannot save to {os.fspath(folder)!r}: {str(existing)!r} is not a writable folder.")


def write_together(folder: str | os.PathLike[str], files: dict[str, bytes]) -> None:
    """Replace all the files or none. Other files in the folder stay, and two writers take turns."""
    check_writable(folder)
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=path))
    try:
        for name, content in files.items():
            with open(draft / name, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        # The lock lies elsewhere, so that it is never uploaded with the folder.
        with FileLock(Path(tempfile.gettempdir(), f"peft-empl-{digest([str(path.resolve()), str(Path.home())])}.lock")):
            _finish_pending(path)
            draft.rename(path / PENDING)
            _finish_pending(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def readme_in(folder: Path) -> bytes | None:
    return (folder / README).read_bytes() if (folder / README).is_file() else None


def _readme_on_hub(repo_id: str, token: str | None, revision: str | None) -> bytes | None:
    if not HfApi(token=token).file_exists(repo_id, README, revision=revision):
        return None
    return Path(hf_hub_download(repo_id, README, revision=revision, token=token)).read_bytes()


def check_can_push(repo_id: str, token: str | None) -> None:
    validate_repo_id(repo_id)
    if not (token or get_token()):
        raise ValueError("Pushing to the Hub needs a token: run `hf auth login`, or set HF_TOKEN.")


def upload(
    repo_id: str,
    contents: Callable[[str, bytes | None], dict[str, bytes]],
    message: str,
    private: bool | None,
    token: str | None = None,
    revision: str | None = None,
) -> Any:
    """One commit of the files that `contents` gives for the repository's whole id and its present README."""
    repo_id = _create_repo(repo_id, private, token, revision)
    files = [CommitOperationAdd(*file) for file in contents(repo_id, _readme_on_hub(repo_id, token, revision)).items()]
    return HfApi(token=token).create_commit(repo_id, files, commit_message=message, revision=revision)


def _create_repo(repo_id: str, private: bool | None, token: str | None, revision: str | None) -> str:
    """Returns the id with its owner."""
    check_can_push(repo_id, token)
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if private and not api.model_info(repo_id).private:
        raise ValueError(
            f"{repo_id!r} is public already, and statistics reveal images. Make it private, or use another id."
        )
    if revision not in (None, "main") and not str(revision).startswith("refs/"):
        api.create_branch(repo_id, branch=str(revision), exist_ok=True)
    return repo_id


def _finish_pending(folder: Path) -> None:
    if (folder / PENDING).is_dir():
        for path in list((folder / PENDING).iterdir()):
            path.replace(folder / path.name)
        (folder / PENDING).rmdir()
