"""An adapter's files, in a folder or on the Hub."""

import difflib
import json
import os
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from importlib import resources
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, get_token, hf_hub_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ...backbones.loading import source_options
from ...backbones.tuned import IMAGE_IDS, TOWER_FILES, TOWER_WEIGHTS
from ...writing import AnyPath, check_writable, current, locked, write_together
from .notes import ADAPTER_CARD, Read, card_files, card_names, given_header

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

#: From the name of the folder or the id of the repository to the card's text.
RenderCard = Callable[[str], str]


def find_file(source: str, name: str, revision: str | None = None) -> Path:
    """`source` is a folder, a Hub id, or `id@revision`."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if (path := current(folder, name)).is_file():
            return path
        raise FileNotFoundError(f"{source!r} is not an adapter: it has no {name}.")
    repo_id, _, named_revision = source.partition("@")
    try:
        return Path(hf_hub_download(repo_id, name, **source_options(repo_id, named_revision or revision)))
    except HFValidationError as error:
        raise FileNotFoundError(f"There is no adapter folder {source!r}.") from error
    except Exception as error:  # the Hub client and its HTTP library each raise their own kinds
        raise FileNotFoundError(
            f"{source!r} is not a folder here, and its {name} did not come from the Hub: {error}"
        ) from error


def reader_of(folder: AnyPath) -> Read:
    return lambda name: path.read_bytes() if (path := current(Path(folder).expanduser(), name)).exists() else None


def name_of(folder: AnyPath) -> str:
    return os.path.basename(os.path.abspath(os.path.expanduser(folder)))


def holds_adapter(read: Read) -> bool:
    """Whether one of ours is there, whole or damaged."""
    config = read(CONFIG_FILE) or b""
    try:
        return json.loads(config)["peft_type"] == "EMPL"
    except (KeyError, TypeError):
        return False
    except (ValueError, RecursionError):
        return b'"EMPL"' in config or b".empl_" in (read(WEIGHTS_FILE) or b"")


def check_can_save(folder: AnyPath) -> None:
    """Fail now, not after the work whose result goes there."""
    check_writable(folder)
    read, path = reader_of(folder), Path(folder).expanduser()
    _check_free(read, os.fspath(folder))
    weights = [*path.glob("model*.safetensors"), *path.glob("pytorch_model*.bin")]
    if weights and (path / "config.json").is_file() and not holds_adapter(read):
        raise FileExistsError(
            f"{os.fspath(folder)!r} holds a model, which transformers would from then on load with this adapter; "
            "use a folder of its own."
        )


def save_adapter(folder: AnyPath, files: dict[str, bytes], card: RenderCard) -> None:
    """An adapter that is there stays whole until the new one is, and the user's changes to its card survive."""
    with locked(folder):
        check_can_save(folder)
        read = reader_of(folder)
        write_together(folder, files | card_files(read, ADAPTER_CARD, card(name_of(folder))), _old_tower(files, read))


def card_header(folder: AnyPath) -> dict[str, str | list[str]]:
    """The `license`, `language`, `datasets` and further `tags` of our card in a local folder, where it has them."""
    return given_header(reader_of(folder), ADAPTER_CARD)


def check_license(license: str | Sequence[str] | None) -> None:
    """The Hub itself checks it only at the commit, after the work is done and the repository is made."""
    known = resources.files(__package__).joinpath("licenses.txt").read_text(encoding="utf-8").split()
    for name in [license] if isinstance(license, str) else license or []:
        if name not in known:
            nearest = difflib.get_close_matches(str(name).lower(), known, n=1) or ["mit"]
            raise ValueError(f"The Hub has no license {name!r}. Use its own name, such as {nearest[0]!r}, or 'other'.")


def check_can_push(repo_id: str, token: str | None) -> None:
    validate_repo_id(repo_id)
    if not (token or get_token()):
        raise ValueError("Pushing to the Hub needs a token: run `hf auth login`, or set HF_TOKEN.")


def upload(
    repo_id: str,
    files: dict[str, bytes],
    card: RenderCard,
    message: str,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
) -> CommitInfo:
    """As `save_adapter`, in one commit. It creates the repository and the branch if need be."""

    def contents(whole_id: str, read: Read) -> dict[str, bytes]:
        _check_free(read, whole_id)
        return files | card_files(read, ADAPTER_CARD, card(whole_id), has_history=True)

    return commit(repo_id, contents, message, private, token, revision, partial(_old_tower, files))


def commit(
    repo_id: str,
    contents: Callable[[str, Read], dict[str, bytes]],
    message: str,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
    stale: Callable[[Read], Collection[str]] = lambda _: (),
) -> CommitInfo:
    """Upload what `contents` gives for the repository's whole id and its present files, and remove the `stale` ones."""
    check_can_push(repo_id, token)
    api = HfApi(token=token)

    @cache
    def exists(name: str) -> bool:
        return api.file_exists(repo_id, name, revision=revision)

    @cache
    def read(name: str) -> bytes | None:
        return Path(api.hf_hub_download(repo_id, name, revision=revision)).read_bytes() if exists(name) else None

    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id  # now with its owner
        if private and not api.model_info(repo_id).private:
            raise ValueError(
                f"{repo_id!r} is public already, and statistics reveal images. Make it private, or use another id."
            )
        if revision not in (None, "main") and not str(revision).startswith("refs/"):
            api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        files = contents(repo_id, read)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(*file) for file in files.items()),
            *(CommitOperationDelete(name) for name in stale(read) if name not in files and exists(name)),
        ]
        return api.create_commit(repo_id, operations, commit_message=message, revision=revision)
    except Exception as error:
        # By name: the client's HTTP library differs between its versions.
        if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
            raise ConnectionError(f"Cannot reach the Hub to push {repo_id!r}: {error}") from error
        raise


def _old_tower(files: dict[str, bytes], read: Read) -> list[str]:
    """The files of an earlier adapter's tuned tower that these do not replace."""
    if IMAGE_IDS.encode() in (read(TOWER_WEIGHTS) or b""):
        return [name for name in TOWER_FILES if name not in files]
    if TOWER_WEIGHTS in files and read(TOWER_WEIGHTS):
        raise FileExistsError(f"The {TOWER_WEIGHTS} that is there is not peft-empl's; use another place.")
    return []


def _check_free(read: Read, place: str) -> None:
    names = [] if holds_adapter(read) else [CONFIG_FILE, WEIGHTS_FILE, "adapter_model.bin"]
    if name := next(filter(read, names), None):
        raise FileExistsError(
            f"{place!r} holds an {name} that is not peft-empl's, such as a LoRA's; use another place."
        )
    card_names(read, ADAPTER_CARD)
