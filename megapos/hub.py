"""The files of a model or a tokenizer, in a folder or on the Hugging Face hub. Nothing else asks the hub.

A hub name may end in `@REVISION`: a branch, a tag or a commit. It is resolved to one commit when the
repository is opened, and every file comes from that commit. When the hub cannot be reached, or under
`HF_HUB_OFFLINE=1`, the commit and the files are those in huggingface_hub's cache.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

# Results depend on no other kind of file. A cache that was filled for use offline often lacks the others.
NEEDED = (".json", ".jinja", ".safetensors")


@dataclass(frozen=True)
class Repository:
    """A folder, or one commit of a repository on the hub. `open_repository` makes one.

    Attributes:
        name: the folder's absolute path, or the hub name without a revision.
        revision: the commit, or None for a folder.
        listing: the files of that commit.
        only_cached: the hub could not be asked for its listing, so it may have more files than these.
    """

    name: str
    revision: str | None = None
    listing: tuple[str, ...] = ()
    only_cached: bool = False

    @property
    def pinned_name(self) -> str:
        """What `open_repository` finds these very files by, whatever the hub gets later."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def files(self, folder: str = "") -> list[str]:
        """The files directly in a folder of the repository, by default its top, as `find` takes them."""
        if self.revision:
            return sorted(file for file in self.listing if file.rpartition("/")[0] == folder)
        paths = Path(self.name, folder).glob("*")
        return sorted(path.relative_to(self.name).as_posix() for path in paths if not path.is_dir())

    def folders(self) -> list[str]:
        """The folders at the top of the repository."""
        if self.revision:
            return sorted({file.partition("/")[0] for file in self.listing if "/" in file})
        return sorted(path.name for path in Path(self.name).iterdir() if path.is_dir())

    def find(self, file: str) -> Path | None:
        """Where a file is on this machine, downloaded if need be.

        None if the repository has no such file, or if it cannot be had and is of no `NEEDED` kind.
        """
        if ".." in file.split("/") or file not in self.files(file.rpartition("/")[0]):
            return None
        if not self.revision:
            if not (path := Path(self.name, file)).exists():
                raise ValueError(f"{file} is a link to a file that is gone; copy the folder again with cp -L")
            return path
        from huggingface_hub import hf_hub_download

        try:
            with _explained(self.name, f"its {file}"):
                return Path(hf_hub_download(self.name, file, revision=self.revision))
        except ValueError as error:
            if file.endswith(NEEDED):
                raise
            logger.warning("going on without the %s of %s: %s", file, self.name, error)
            return None

    def read_object(self, file: str) -> dict[str, Any] | None:
        """The JSON object in a file, or None if the repository has no such file."""
        if not (path := self.find(file)):
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{file} must hold a JSON object")
        return content


def open_repository(name: str | Path) -> Repository:
    """The folder of that name if there is one, or else the hub's `owner/name` or `owner/name@revision`.

    Every failure here and in `Repository` is a ValueError that reads on from "cannot load NAME: ".
    """
    if (folder := Path(name).expanduser()).is_dir():
        return Repository(str(folder.absolute()))
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, _, revision = str(name).partition("@")
    # This call resolves the revision, and caches the commit and its list of files for use offline.
    with _explained(repository, "it"), disable_progress_bars():
        configs = ["config.json", "tokenizer_config.json"]
        try:
            snapshot = Path(snapshot_download(repository, revision=revision or None, allow_patterns=configs))
        except errors.IncompleteSnapshotError as error:  # `find` reports a missing file, if it is needed
            snapshot = Path(error.snapshot_path)
    try:
        listing = [file.path for file in get_cached_repo_tree(repository, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:  # offline, with a cache that was filled file by file
        listing = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        return Repository(repository, snapshot.name, tuple(listing), only_cached=True)
    return Repository(repository, snapshot.name, tuple(listing))


@contextmanager
def _explained(repository: str, wanted: str) -> Iterator[None]:
    """Turn what huggingface_hub raises into a ValueError that names the cause and the way out."""
    from huggingface_hub import errors, is_offline_mode

    try:
        yield
    except errors.GatedRepoError:
        raise ValueError(
            f"it is a gated model; ask for access at https://huggingface.co/{repository}, then log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise ValueError(f"the hub's {repository} has no branch, tag or commit of that name") from None
    except errors.RepositoryNotFoundError:
        raise ValueError(
            "it is not a folder, and the hub has no public model of that name; check the spelling"
        ) from None
    except errors.HFValidationError:
        raise ValueError("it is not a folder, and not a hub name such as owner/name") from None
    except Exception as error:  # a broken download raises an error of whichever HTTP library is in use
        if is_offline_mode():
            raise ValueError(
                f"it is not a folder, HF_HUB_OFFLINE is set, and the cache lacks {wanted}; run once with "
                "HF_HUB_OFFLINE=0"
            ) from None
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"it is not a folder, and the hub did not serve {wanted} ({reason})") from None
