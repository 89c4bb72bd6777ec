"""A prepared TFDS directory, read with neither TensorFlow nor TFDS."""

import json
import re
from dataclasses import dataclass
from typing import Any

from feedline.core.interfaces import Reader, Requirements
from feedline.protocol.errors import PipelineError
from feedline.sources.base.file_partitioning import FileReader, FileSource
from feedline.sources.tf_formats.array_record import ArrayRecord
from feedline.sources.tf_formats.tfds_features import TfdsDecoder, iterate_leaves
from feedline.sources.tf_formats.tfrecord import TFRecord
from feedline.storage import files, object_store

_DEFAULT_FILENAME_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION = re.compile(r"/(\d+)\.(\d+)\.(\d+)/dataset_info\.json$")


@dataclass(frozen=True)
class Tfds(FileSource):
    """The source of `read_tfds`. Its one pattern is the data directory."""

    name: str
    split: str
    max_errors: int = 0  # The bad records that an epoch may skip.

    def describe(self) -> str:
        return f"read_tfds({self.name!r}, {self.split!r})"

    def open(self, requirements: Requirements) -> Reader:
        directory = self._find_version_directory()
        try:
            info = _read_json(f"{directory}/dataset_info.json")
            shards = self._list_shards(info)
            feature_spec = _read_json(f"{directory}/features.json")
            decoder = TfdsDecoder(leaves=tuple(iterate_leaves(feature_spec)))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise PipelineError(
                f"The dataset_info.json or features.json in {object_store.redact_url(directory)} "
                f"is not as TFDS writes it ({error!r}). Prepare the data set again, or use "
                "read_tfrecord."
            ) from None
        paths = tuple(f"{directory}/{name}" for name, _ in shards)
        if info.get("fileFormat") == "array_record":
            return ArrayRecord(paths, decoder, max_errors=self.max_errors).open(requirements)
        reader = TFRecord(paths, self.block_bytes, self.max_errors, decoder).open(requirements)
        assert isinstance(reader, FileReader)
        # A failed copy often leaves an empty file, which is a valid TFRecord file.
        lengths = dict(shards)
        for file in reader._files:
            if not file.size and (record_count := lengths.get(file.path.rpartition("/")[2])):
                raise PipelineError(
                    f"{file} is empty, but dataset_info.json gives it {record_count} records. "
                    "Copy it again."
                )
        return reader

    def _find_version_directory(self) -> str:
        """Returns the directory of the highest version that `name` matches."""
        name, _, version = self.name.partition(":")
        base = f"{self.patterns[0].rstrip('/')}/{name}"
        info_paths = files.list_paths(f"{base}/{version or '*'}/dataset_info.json")
        if not info_paths and (metadata_paths := files.list_paths(f"{base}/.config/metadata.json")):
            base += "/" + _read_json(metadata_paths[0]).get("default_config_name", "")
            info_paths = files.list_paths(f"{base}/{version or '*'}/dataset_info.json")
        versions = {
            tuple(map(int, match.groups())): path
            for path in info_paths
            if (match := _VERSION.search(path))
        }
        if not versions:
            raise PipelineError(
                f"There is no {object_store.redact_url(base)}/{version or '<version>'}/"
                "dataset_info.json. Check data_dir, and the name, as in 'c4/en:3.0.1'. Feedline "
                "downloads nothing: prepare the data set with `tfds build`."
            )
        return versions[max(versions)].rpartition("/")[0]

    def _list_shards(self, info: dict[str, Any]) -> list[tuple[str, int]]:
        """Returns the name and the record count of each file in `split`."""
        if (file_format := info.get("fileFormat", "tfrecord")) not in ("tfrecord", "array_record"):
            raise PipelineError(
                f"{self.describe()} is stored as {file_format}, not as tfrecord or array_record. "
                "Prepare it in one of those, or give tfds.data_source(...) to from_items."
            )
        splits, shards = {split["name"]: split for split in info["splits"]}, []
        for split_name in splits if self.split == "all" else map(str.strip, self.split.split("+")):
            if split_name not in splits:
                hint = " For a part of one, use take or filter." if "[" in split_name else ""
                raise PipelineError(
                    f"{self.name} has no split {split_name!r}, only {sorted(splits)}.{hint}"
                )
            lengths = splits[split_name]["shardLengths"]
            shard_count = f"{len(lengths):05}"
            for index, length in enumerate(lengths):
                shard_index = f"{index:0{len(shard_count)}}"
                name = (
                    splits[split_name].get("filepathTemplate") or _DEFAULT_FILENAME_TEMPLATE
                ).format(
                    DATASET=info["name"],
                    SPLIT=split_name,
                    FILEFORMAT=file_format,
                    SHARD_INDEX=shard_index,
                    NUM_SHARDS=shard_count,
                    SHARD_X_OF_Y=f"{shard_index}-of-{shard_count}",
                )
                shards.append((name, int(length)))
        return shards


def _read_json(path: str) -> Any:
    (file,) = files.find_files((path,))
    with file.open() as stream:
        return json.load(stream)
