"""Records of the work that a build has finished but not committed, from which it resumes."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pydantic

from udcsit_datasets.format.manifest import Shard
from udcsit_datasets.format.schema import SplitSchema
from udcsit_datasets.io.files import open_atomic_writer

from ..analysis import flare_maps
from .reader import StoredShard

_HEADER_KEY = b"receipt"


class AlignmentFailureRecord(pydantic.BaseModel, frozen=True):
    """The id of a pair whose alignment failed, and the reason."""

    id: str
    reason: str


@dataclass(frozen=True)
class ShardCheckpoint:
    """The checkpoint of a shard that has been written completely.

    Its file is an Arrow stream of the shard's metadata table, with a JSON header in the schema metadata.

    Attributes:
        stored_shard: The shard.
        file_hashes: The hashes of the source files that were read for the shard, by stat fingerprint.
    """

    stored_shard: StoredShard
    file_hashes: Mapping[str, str]

    @classmethod
    def from_file(cls, path: Path, shard_directories: Iterable[Path]) -> Self | None:
        """Read a checkpoint.

        Return None unless it has the current maps, and one of `shard_directories` has its shard, with its size and
        mtime.
        """
        try:
            with pa.memory_map(str(path)) as file:
                table = pa.ipc.open_stream(file).read_all()
            header = json.loads(table.schema.metadata[_HEADER_KEY])
        except OSError, ValueError:
            return None
        if not table.num_rows or header.get("maps_version") != flare_maps.MAPS_VERSION:
            return None
        shard = Shard(**header["shard"])
        schema_fields = header["schema"] | {"shape": tuple(header["schema"]["shape"])}
        schema = SplitSchema(**schema_fields)
        for directory in shard_directories:
            shard_path = directory / shard.path
            if not shard_path.exists():
                continue
            status = shard_path.stat()
            if status.st_size == shard.size and status.st_mtime_ns == header["written"]:
                metadata_table = table.replace_schema_metadata()
                stored_shard = StoredShard(directory, shard, schema, metadata_table, job_keys=header["keys"])
                return cls(stored_shard, header["file_hashes"])
        return None

    def write_file(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically."""
        shard_path = self.stored_shard.directory / self.stored_shard.shard.path
        header = {
            "shard": self.stored_shard.shard.model_dump(),
            "schema": asdict(self.stored_shard.schema),
            "keys": self.stored_shard.job_keys,
            "file_hashes": self.file_hashes,
            "maps_version": flare_maps.MAPS_VERSION,
            "written": shard_path.stat().st_mtime_ns,
        }
        table = self.stored_shard.metadata_table.replace_schema_metadata({_HEADER_KEY: json.dumps(header)})
        with open_atomic_writer(path) as file, pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table)
