"""A user's tf.data function as a source."""

from dataclasses import dataclass

from feedline.common import hashing
from feedline.core.interfaces import BlockContext, Reader, Requirements, describe_function
from feedline.core.table import Table
from feedline.operators.tf_data import import_tf_backend
from feedline.sources.python import ShardReader, Shards, wrap_user_error


@dataclass(frozen=True)
class TfShards(Shards):
    """The arguments of `from_tf_data`."""

    seed_name = "tf.data"

    def describe(self) -> str:
        return f"from_tf_data({describe_function(self.fn)}, {self.count})"

    def open(self, requirements: Requirements) -> Reader:
        return _TfShardReader(self)


class _TfShardReader(ShardReader):
    def read(self, context: BlockContext) -> Table:
        tf_data, (_, epoch, shard) = import_tf_backend(), context.block
        seed = hashing.hash_values(f"from_tf_data{context.source_scope}", epoch, shard)
        try:
            dataset = tf_data.build_dataset(lambda: self._source.fn(shard, epoch), seed)
            return Table.from_records(*tf_data.collect_rows(dataset))
        except Exception as error:
            raise wrap_user_error(f"{self._source.describe()}, shard {shard},", error) from error
