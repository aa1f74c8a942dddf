"""Writes checkpoints in the background, whole or not at all."""

import contextlib
import shutil
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megapos.checkpoint import MANIFEST, Checkpoint, DamagedError, Manifest, file_checksum

from ..launch.liveness import NEVER
from .files import sync, write_whole
from .run_folder import RunFolder


class Saver:
    """Each rank writes into a hidden folder. When all have, rank 0 adds the manifest and renames it."""

    def __init__(self, run: RunFolder, keep: int) -> None:
        self.run, self.keep = run, keep
        self._group = dist.new_group(backend="gloo", timeout=NEVER)  # the thread's own
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future | None = None
        self._newest = max(run.saved_steps(), default=0)
        self._healthy_until = 0

    def save(self, manifest: Manifest, tensors: Iterable[tuple[str, str, Tensor]]) -> None:
        """Return once the tensors are copied. Rank 0's manifest is written, with the files filled in."""
        self.wait()
        files: dict[str, dict[str, Tensor]] = {}
        for kind, name, tensor in tensors:
            files.setdefault(f"{kind}-{dist.get_rank():05}.safetensors", {})[name] = tensor.contiguous()
        self._newest = manifest.step
        self._writing = self._thread.submit(self._write, manifest, files)

    def wait(self) -> None:
        """Finish the save that is under way, and raise if it failed."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def check(self) -> None:
        """Raise if a save has failed by now."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def vouch_until(self, step: int) -> None:
        """Say that the checkpoints up to this step are known to be healthy, so that older ones may go."""
        newest_was_in_doubt = self._newest > self._healthy_until
        self._healthy_until = step
        if newest_was_in_doubt and self._newest <= step and dist.get_rank() == 0:
            self._thread.submit(self._remove_old)

    def close(self) -> None:
        """Finish saving and removing."""
        self._thread.shutdown()
        self.wait()

    def _write(self, manifest: Manifest, files: dict[str, dict[str, Tensor]]) -> None:
        partial = self.run.checkpoints / f".step_{manifest.step}.partial"
        checksums, problem = {}, None
        try:
            partial.mkdir(parents=True, exist_ok=True)
            for name in list(files):
                save_file(files.pop(name), partial / name, metadata={"format": "pt"})
                (partial / name).chmod(partial.stat().st_mode & 0o666)  # safetensors makes it private
                sync(partial / name)
                checksums[name] = file_checksum(partial / name)
        except (OSError, SafetensorError) as error:
            problem = f"rank {dist.get_rank()}: {error}"
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, (checksums, problem), group=self._group)
        if dist.get_rank() != 0:
            return
        try:
            if problems := [problem for _, problem in everyones if problem]:
                raise OSError(problems[0])
            checksums = {name: checksum for theirs, _ in everyones for name, checksum in theirs.items()}
            self._commit(partial, replace(manifest, files=checksums))
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(
                f"could not save step {manifest.step} in {self.run.checkpoints} ({error}). Earlier "
                "checkpoints are unharmed; put that right and run the same command again"
            ) from error
        self._remove_old()

    def _commit(self, partial: Path, manifest: Manifest) -> None:
        if missing := [name for name in manifest.files if not (partial / name).exists()]:
            raise OSError(f"rank 0 cannot see {missing[0]}; run_dir must be on storage that all ranks share")
        write_whole(partial / MANIFEST, manifest.to_json())
        folder = partial.rename(self.run.checkpoint_folder(manifest.step))
        sync(self.run.checkpoints)
        write_whole(self.run.latest, folder.name + "\n")

    def _remove_old(self) -> None:
        """Leave the newest `keep`, and in any case the newest that is known to be healthy.

        Only the files that a manifest lists are removed. The manifest goes last, so that if the process is
        killed halfway, the next call can finish the job.
        """
        saved = self.run.saved_steps()
        healthy = next((step for step in saved if step <= self._healthy_until), 0)
        old = [saved[step] for step in list(saved)[self.keep :] if step < healthy] if self.keep else []
        for folder in old:
            with contextlib.suppress(DamagedError, OSError):  # someone else's, or it holds their files too
                if not folder.is_symlink():
                    for name in [*Checkpoint.open(folder).manifest.files, MANIFEST]:
                        (folder / name).unlink(missing_ok=True)
                    folder.rmdir()
