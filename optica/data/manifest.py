"""A prepared dataset's index.json: its source directory and the settings it was encoded with."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from optica.config.encoding import PromptConfig, VAEMode
from optica.errors import DataError
from optica.utils.filesystem import check_format_version, read_json, write_json
from optica.utils.fingerprints import fingerprints_match

DATASET_FORMAT_VERSION = 2
MANIFEST_FILE = "index.json"


@dataclass(frozen=True)
class DatasetEncoding:
    """The settings that a dataset's stored tensors depend on. The field names are stored keys."""

    vae: str
    text_encoder: str
    height: int
    width: int
    fps: int
    vae_mode: VAEMode = "image"
    wording: PromptConfig = PromptConfig()
    teacher: str | None = None
    # The fingerprints of the encoders, keyed by "vae", "text_encoder" and "teacher".
    identities: dict[str, str] = field(default_factory=dict)

    def check_matches_stored(
        self, stored: "DatasetEncoding", directory: Path, ignored_fields: Collection[str] = ()
    ) -> None:
        """Raise a `DataError` that names the first field in which `stored` differs from this.

        Encoders are compared by fingerprint, or by name if either side has no fingerprint.

        Args:
            stored: The encoding that the dataset was prepared with.
            directory: The dataset's directory, for the message.
            ignored_fields: The fields that may differ.
        """
        for name in (encoding_field.name for encoding_field in fields(self)):
            if name == "identities" or name in ignored_fields or self._field_matches(stored, name):
                continue
            recipe_value = getattr(self, name)
            stored_value = getattr(stored, name)
            if name == "wording" or recipe_value == stored_value:
                difference = f"another {name} than the recipe's"
            else:
                difference = f"{name} {stored_value}, and the recipe has {recipe_value}"
            hint = "match the recipe to it, or prepare into another directory with these flags"
            if name in self.identities and not stored.identities:
                hint += (
                    f". If the {name} is a copy of the same weights, repeat the original "
                    "`optica prepare` command, which stores fingerprints without encoding again"
                )
            raise DataError(f"{directory} was prepared with {difference}: {hint}")

    def _field_matches(self, stored: "DatasetEncoding", name: str) -> bool:
        if name in self.identities and name in stored.identities:
            return fingerprints_match(self.identities[name], stored.identities[name])
        return getattr(self, name) == getattr(stored, name)


class DatasetManifest(NamedTuple):
    """The content of index.json. The field names are stored keys."""

    videos: str  # the directory that the dataset was prepared from
    encoding: DatasetEncoding | None = None  # None until something is encoded
    format_version: int = DATASET_FORMAT_VERSION

    @classmethod
    def read(cls, directory: Path) -> "DatasetManifest":
        """Read and validate the index.json in `directory`."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            raise DataError(
                f"{directory} is not a prepared dataset: create one with `optica prepare`"
            )
        content = read_json(path)
        check_format_version(content, DATASET_FORMAT_VERSION, path)
        try:
            encoding = None
            encoding_fields = content["encoding"]
            if encoding_fields is not None:
                prompt_config = PromptConfig(**encoding_fields.get("wording", {}))
                encoding = DatasetEncoding(**encoding_fields | {"wording": prompt_config})
            return cls(
                videos=content["videos"],
                encoding=encoding,
                format_version=content["format_version"],
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise DataError(f"{path} is damaged: {error}") from None

    def write(self, directory: Path) -> None:
        """Replace the index.json in `directory` atomically."""
        encoding_fields = None if self.encoding is None else asdict(self.encoding)
        write_json(directory / MANIFEST_FILE, self._asdict() | {"encoding": encoding_fields})
