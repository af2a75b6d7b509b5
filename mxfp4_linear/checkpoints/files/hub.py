"""Finding a checkpoint's folder: on this machine, or by downloading it from the hub."""

import fnmatch
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mxfp4_linear.checkpoints.files.tensor_files import reading
from mxfp4_linear.errors import MXFP4Error

Location = str | os.PathLike[str]

HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\w[\w./-]*))?", re.ASCII)
_OTHER_FORMATS = {
    "*.gguf": "the GGUF",
    "*.onnx": "the ONNX",
    "*.nemo": "NeMo's",
    "*.h5": "Keras's",
    "*.msgpack": "Flax's",
    "consolidated*.safetensors": "Mistral's own",
}


def local_path(location: Location) -> Path:
    if not isinstance(location, str | os.PathLike) or "\0" in str(location):
        raise MXFP4Error(f"{location!r} is not a path or a hub name")
    try:
        str(location).encode()
        return Path(location).expanduser()
    except UnicodeError:
        raise MXFP4Error(
            f"{os.fsencode(location)!r}: the path is not UTF-8, as safetensors needs; rename it"
        ) from None
    except RuntimeError:
        raise MXFP4Error(
            f"{location}: there is no such user; your own home folder is written ~/"
        ) from None


def refuse_other_formats(names: Sequence[str]) -> None:
    for pattern, kind in _OTHER_FORMATS.items():
        for name in fnmatch.filter(names, pattern):
            raise MXFP4Error(
                f"{name} is in {kind} format, which cannot be read; "
                "start from the model's safetensors release for Transformers"
            )


def as_hub_model(location: Location, revision: str | None, **options: Any) -> "HubModel | None":
    """Return None for a folder. A hub name may carry its revision, as `name@revision`."""
    path = local_path(location)
    with reading(path):
        if path.is_dir():
            if revision:
                raise MXFP4Error(
                    f"this is a folder, and only a hub name has a revision {revision!r}"
                )
            return None
        if path.exists():
            refuse_other_formats([path.name])
            raise MXFP4Error("this is a file; give the folder that holds it and config.json")
        if not (isinstance(location, str) and (spelled := _HUB_NAME.fullmatch(location))):
            raise MXFP4Error("no such folder")
        if revision and spelled["revision"] not in (None, revision):
            raise MXFP4Error(f"it names one revision, and {revision!r} is another; give one")
    return HubModel(spelled["name"], revision or spelled["revision"], **options)


class HubModel:
    def __init__(self, name: str, revision: str | None, **options: Any) -> None:
        """`options` are those of `HUB_OPTIONS`."""
        self.name, self.revision, self._options = name, revision, options
        self._is_offline = False

    def fetch(self, patterns: Sequence[str], cached_file: str) -> Path:
        """Download the files that match. Offline, any cache that has `cached_file` will do."""
        import huggingface_hub

        with self._hub_errors():
            try:
                folder = huggingface_hub.snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=list(patterns),
                    **self._options,
                )
            except huggingface_hub.errors.LocalEntryNotFoundError:
                # Other libraries fetch only what they read, which the hub calls incomplete.
                file = huggingface_hub.try_to_load_from_cache(
                    self.name, cached_file, self._options.get("cache_dir"), self.revision
                )
                if not isinstance(file, str):
                    raise
                self._warn_of_offline()
                return Path(file).parent
        return Path(str(folder))

    def file_names(self) -> list[str]:
        """Return all files of the repository, or none if the hub does not answer."""
        import huggingface_hub

        with suppress(MXFP4Error), self._hub_errors():
            return huggingface_hub.list_repo_files(self.name, revision=self.revision)
        return []

    def headers(self) -> dict[str, Any]:
        """Return what each file of weights holds, without fetching the weights."""
        import huggingface_hub

        with self._hub_errors():
            found = huggingface_hub.get_safetensors_metadata(self.name, revision=self.revision)
        return found.files_metadata

    def _warn_of_offline(self) -> None:
        if not self._is_offline:
            warnings.warn(
                f"{self.name}: the hub cannot be reached, so only its cached files are used",
                stacklevel=2,
            )
        self._is_offline = True

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        from huggingface_hub.errors import GatedRepoError

        try:
            yield
        except Warning:
            raise
        except GatedRepoError:
            raise MXFP4Error(
                f"{self.name}: the model is gated; accept its terms on the hub, and log in with "
                "`hf auth login` or set HF_TOKEN"
            ) from None
        except Exception as error:  # the hub raises its HTTP library's errors, which vary
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            revision = f" at the revision {self.revision!r}" if self.revision else ""
            raise MXFP4Error(
                f"{self.name}: no such folder, and the hub gave no model of that name{revision} "
                f"({cause})"
            ) from None
