"""The Pipeline class: the operators as users write them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Never

from msgspec.structs import replace as with_fields

from feedline.common.validation import (
    resolve_max_errors,
    validate_choice,
    validate_field_name,
    validate_field_names,
    validate_function,
    validate_integer,
    validate_number,
    validate_optional_count,
)
from feedline.core.interfaces import Operator
from feedline.execution import in_process
from feedline.execution.program import Program
from feedline.operators import batch, bucket, fields, images, row_functions
from feedline.operators.cache import Cache
from feedline.operators.columns import MapColumns
from feedline.operators.length_policy import LENGTH_POLICIES, LengthPolicy
from feedline.operators.tf_data import ApplyTfData
from feedline.ordering.nodes import Batches, Bucket, Concat, Mux, Node, Order, Shuffle
from feedline.pipeline import method_hints
from feedline.pipeline.text_methods import TextMethods
from feedline.planner import pushdown, randomness, repeats, shuffles
from feedline.planner.compiler import compile_tree
from feedline.planner.explain import explain_program
from feedline.planner.seeds import validate_seed


class Pipeline(TextMethods):
    """A recipe for a stream of rows.

    Each operator returns a new pipeline, and reads no data. It raises TypeError or ValueError for
    an invalid argument, and PipelineError if it cannot follow the operators before it. A fault in
    the data or in a function raises PipelineError when the pipeline is read.
    """

    def __init__(self, order: Order) -> None:
        if not isinstance(order, Node):
            raise TypeError(
                "Start a pipeline with a source, such as fp.from_items or fp.read_jsonl."
            )
        self._order = order

    if not TYPE_CHECKING:  # A type checker would take it for a sign that every name exists.

        def __getattr__(self, name):
            message = f"A Pipeline has no {name!r}. {method_hints.HINTS.get(name, '')}".strip()
            raise AttributeError(message, name=name, obj=self)

    def __iter__(self) -> Iterator[Any]:
        """Runs the pipeline in this process. The rows are those that a Loader would batch."""
        return in_process.iterate_rows(open_program(self))

    def map(self, fn: Callable[[Any], Any], nesting_level: int = 0) -> Pipeline:
        """Replaces each row by `fn(row)`.

        Args:
            fn: A deterministic function.
            nesting_level: How many lists deep `fn` applies. -1 means the leaves.
        """
        validate_function("map's fn", fn)
        return self._append_operator(
            row_functions.Map(fn, validate_integer("nesting_level", nesting_level, -1))
        )

    def random_map(self, fn: Callable[[Any, Any], Any], *, seed: int | None = None) -> Pipeline:
        """Replaces each row by `fn(row, rng)`.

        Args:
            fn: Gets a NumPy Generator for that row and epoch, which it must not keep.
            seed: Fixes the draws. Separate calls draw independently even if their seeds are equal.
        """
        validate_function("random_map's fn", fn)
        return self._append_operator(row_functions.RandomMap(fn, validate_seed(seed)))

    def filter(
        self, fn: Callable[[Any], Any], nesting_level: int = 0, drop_empty_batches: bool = True
    ) -> Pipeline:
        """Keeps the rows for which `fn(row)` is True, and counts the others as dropped.

        Args:
            fn: A deterministic function that returns a bool.
            nesting_level: How many lists deep `fn` applies. -1 means the leaves.
            drop_empty_batches: Whether to remove the lists that lose all their items.
        """
        validate_function("filter's fn", fn)
        level = validate_integer("nesting_level", nesting_level, -1)
        return self._append_operator(row_functions.Filter(fn, level, bool(drop_empty_batches)))

    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> Pipeline:
        """Replaces each row by the rows of `fn(row)`."""
        validate_function("flat_map's fn", fn)
        return self._append_operator(row_functions.FlatMap(fn))

    def map_columns(self, fn: Callable[[Any], Any]) -> Pipeline:
        """A vectorized map. `fn` gets many rows as a dict of columns, and returns as many.

        A column is an array, or a list for text and ragged rows. A row's result must not depend
        on the other rows.
        """
        validate_function("map_columns' fn", fn)
        return self._append_operator(MapColumns(fn))

    def apply_tf_data(
        self, fn: Callable[[Any], Any], *, per_block: bool = False, seed: int | None = 0
    ) -> Pipeline:
        """Runs tf.data steps on each block.

        Args:
            fn: A function from a tf.data.Dataset of rows to another.
            per_block: Allows steps that look at several rows, such as `batch`. They restart in each
                block.
            seed: Seeds random operations, together with the block and the epoch. None forbids them,
                so that `cache` may follow.
        """
        validate_function("apply_tf_data's fn", fn)
        seed = None if seed is None else validate_integer("seed", seed)
        return self._append_operator(ApplyTfData(fn, bool(per_block), seed))

    def rekey(self, key_map: Mapping[str, str | None] | None) -> Pipeline:
        """Keeps the fields that `key_map` lists, as new name to old name, and drops the others."""
        if not key_map:
            return self
        if not isinstance(key_map, Mapping):
            raise TypeError(f"rekey takes a dict from new name to old name, not {key_map!r}.")
        renames = {new: old for new, old in key_map.items() if old}
        validate_field_names("rekey's keys and values", [*renames, *renames.values()])
        return self._append_operator(fields.Rekey(tuple(renames.items())))

    def select(self, *keys: str) -> Pipeline:
        """Keeps only the fields named by `keys`."""
        if not keys or not all(isinstance(key, str) for key in keys):
            raise TypeError(f"select takes field names, as in select('a', 'b'), not {keys!r}.")
        return self.rekey({key: key for key in keys})

    def shuffle(
        self,
        *misplaced: Never,
        buffer_size: int | None = None,
        unbatch_level: int = 0,
        seed: int | None = None,
    ) -> Pipeline:
        """Puts each epoch in a new random order.

        Args:
            buffer_size: If given, only each run of this many rows is permuted.
            unbatch_level: The levels of lists to remove first, as by `unbatch`.
            seed: Fixes the order. The default is 0, except that inputs of `zip` get different ones.

        Raises:
            PipelineError: The whole epoch cannot be shuffled. The message says what to write.
        """
        if misplaced:
            raise TypeError(
                f"shuffle({misplaced[0]!r}) is ambiguous. Write shuffle(seed={misplaced[0]!r}), or "
                f"shuffle(buffer_size={misplaced[0]!r}) to permute only runs of that many rows."
            )
        order, seed = self._unbatch_order(unbatch_level), validate_seed(seed)
        if buffer_size is None:
            return Pipeline(shuffles.plan_shuffle(order, seed))
        size = validate_integer("buffer_size", buffer_size, 1)
        return Pipeline(pushdown.wrap_each_epoch(order, Shuffle(size, seed)))

    def repeat(self, count: int | None = None) -> Pipeline:
        """Goes over the stream `count` times, or without end. Each pass is an epoch.

        Raises:
            PipelineError: The repeat is endless, and follows a `mix` of finite inputs that was
                not given `when_exhausted`.
        """
        count = None if count is None else validate_integer("repeat's count", count, 1)
        return Pipeline(repeats.plan_repeat(self._order, count))

    def decode_image(
        self,
        key: str,
        *,
        on_error: Literal["raise", "skip"] = "raise",
        max_errors: int | None = None,
    ) -> Pipeline:
        """Decodes an image file's bytes to uint8 RGB of shape [height, width, 3].

        A crop that follows directly is fused with it, which is much faster.

        Args:
            key: The field that holds the bytes, and gets the pixels.
            on_error: "skip" leaves out a bad image and counts it as "corrupt". "raise" does not.
            max_errors: The number of images that an epoch may skip, by default 10.
        """
        validate_field_name("key", key)
        return self._append_operator(
            images.DecodeImage(key, resolve_max_errors(on_error, max_errors))
        )

    def random_resized_crop(
        self,
        key: str,
        size: int | tuple[int, int],
        *,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        seed: int | None = None,
    ) -> Pipeline:
        """Crops a random box of each image, and resizes it.

        Args:
            key: The field that holds the image.
            size: The side of the result, or its (height, width).
            scale: The bounds of the box's share of the image's area.
            ratio: The bounds of the box's width divided by its height.
            seed: As for `random_map`.
        """
        validate_field_name("key", key)
        limits = images.validate_bounds("scale", scale, 1), images.validate_bounds("ratio", ratio)
        seed = validate_seed(seed)
        return self._append_operator(
            images.RandomResizedCrop(key, images.validate_size(size), *limits, seed)
        )

    def center_crop(
        self, key: str, size: int | tuple[int, int], *, fraction: float = 1.0
    ) -> Pipeline:
        """Crops the central box of each image that has the aspect ratio of `size`, and resizes it.

        Args:
            key: The field that holds the image.
            size: The side of the result, or its (height, width).
            fraction: The box's sides, as a fraction of those of the largest such box.
        """
        validate_field_name("key", key)
        validate_number("fraction", fraction)
        if not 0 < fraction <= 1:
            raise ValueError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
        return self._append_operator(
            images.CenterCrop(key, images.validate_size(size), float(fraction))
        )

    def random_flip(self, key: str, *, seed: int | None = None) -> Pipeline:
        """Mirrors the image in field `key` horizontally, with probability one half.

        `seed` is as for `random_map`.
        """
        return self._append_operator(
            images.RandomFlip(validate_field_name("key", key), validate_seed(seed))
        )

    def cache(
        self, directory: str | os.PathLike[str] | None = None, *, max_bytes: int = 64 << 30
    ) -> Pipeline:
        """Stores the rows on the workers' disk, for later epochs, restarts and jobs.

        Each epoch is still shuffled afresh. The operators before it must not be random.

        Args:
            directory: Where to store them, by default ~/.cache/feedline.
            max_bytes: The limit on all that `directory` holds.
        """
        return Pipeline(pushdown.plan_cache(self._order, Cache.create(directory, max_bytes)))

    def batch(
        self,
        batch_size: int,
        drop_last: bool = False,
        unbatch_level: int = 0,
        *,
        per_block: bool = False,
    ) -> Pipeline:
        """Makes lists of consecutive rows.

        Args:
            batch_size: The number of rows in a list.
            drop_last: Whether to drop a last, shorter list.
            unbatch_level: The levels of lists to remove first, as by `unbatch`.
            per_block: Whether each block may end with a shorter list.
        """
        try:
            size = int(batch_size)  # As Paddle does, so that 2.5 is 2.
        except (TypeError, ValueError, OverflowError) as error:
            raise type(error)(f"batch_size must be a number, not {batch_size!r}.") from None
        size, order = validate_integer("batch_size", size, 1), self._unbatch_order(unbatch_level)
        if per_block:
            return Pipeline(
                pushdown.push_operator(order, batch.BatchRows(True, size, bool(drop_last)))
            )
        return Pipeline(Batches(size, bool(drop_last), inputs=(pushdown.lower_batches(order),)))

    def unbatch(self, unbatch_level: int = 1) -> Pipeline:
        """Removes `unbatch_level` levels of lists, or all of them if it is -1."""
        return Pipeline(self._unbatch_order(unbatch_level))

    def collate(self, collate_fn: Callable[[list[Any]], Any] | None = None) -> Pipeline:
        """Turns each list into arrays, field by field, or into `collate_fn(list)`."""
        if collate_fn is None:
            return Pipeline(pushdown.plan_collate(self._order))
        validate_function("collate_fn", collate_fn)
        return self._append_operator(batch.Collate(collate_fn))

    def groupby(
        self,
        group_key_fn: Callable[[Any], Any],
        buffer_size: int = 10000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
        unbatch_level: int = 0,
        *,
        per_block: bool = False,
    ) -> Pipeline:
        """Makes lists of rows that share a key, in the order of their arrival.

        Args:
            group_key_fn: Returns the key of a row.
            buffer_size: When this many rows are buffered, the largest group is emitted.
            group_size: A group is emitted when it has this many rows.
            guaranteed_group_size: A smaller group is an error. By default it is `group_size`.
            drop_remaining: Whether to drop and count such a group instead.
            unbatch_level: The levels of lists to remove first, as by `unbatch`.
            per_block: Whether the groups may restart in each block.
        """
        validate_function("group_key_fn", group_key_fn)
        size = validate_optional_count("group_size", group_size)
        min_size = (
            validate_optional_count("guaranteed_group_size", guaranteed_group_size) or size or 1
        )
        if not min_size <= (size or min_size) <= validate_integer("buffer_size", buffer_size, 1):
            raise ValueError(
                f"guaranteed_group_size ({guaranteed_group_size}), group_size ({group_size}) and "
                f"buffer_size ({buffer_size}) must not decrease in that order."
            )
        operator = batch.GroupBy(
            per_block, group_key_fn, buffer_size, size, min_size, drop_remaining
        )
        return Pipeline(pushdown.push_operator(self._unbatch_order(unbatch_level), operator))

    def bucket(
        self,
        key: str | Iterable[str],
        batch_size: int,
        *,
        max_length: int | None = None,
        max_tokens: int | None = None,
        lengths: Iterable[int] | None = None,
        max_shapes: int = 16,
        multiple_of: int = 1,
        batch_multiple_of: int = 1,
        sort: bool = False,
        shuffle: bool = True,
        seed: int = 0,
        buffer_size: int | None = None,
        drop_last: bool = False,
        too_long: LengthPolicy = "error",
        per_block: bool = False,
    ) -> Pipeline:
        """Makes padded batches of rows of similar length, for a Loader with `batch_size=None`.

        Args:
            key: The field whose length counts. Rows get a `key_length`. With several keys, the
                longest counts.
            batch_size: The maximum number of rows in a batch.
            max_length: The length of the longest row.
            max_tokens: A limit on rows x length, so that batches of long rows have fewer of them.
            lengths: The lengths that batches are padded to. By default they are fitted to the data.
            max_shapes: The number of lengths to fit.
            multiple_of: Lengths are multiples of this.
            batch_multiple_of: Row counts are multiples of this.
            sort: Whether a batch holds rows that are adjacent in length, ascending.
            shuffle: Whether to permute the rows and the batches of each run.
            seed: Fixes those permutations.
            buffer_size: The rows of a run, which is arranged by itself. By default about 256
                batches.
            drop_last: Whether to drop a run's one short batch instead of padding it.
            too_long: What happens to a longer sequence: an "error", or a counted "drop" or
                "truncate". Truncation keeps the special tokens that `tokenize` appended.
            per_block: Whether the runs may restart in each block.
        """
        if not (keys := validate_field_names("key", key)):
            raise ValueError("bucket needs a key: the field whose length counts.")
        seed = validate_integer("seed", seed)
        sort, shuffle, drop_last = bool(sort), bool(shuffle), bool(drop_last)
        validate_choice("too_long", too_long, LENGTH_POLICIES)
        buckets = bucket.make_buckets(
            batch_size, max_length, max_tokens, lengths, max_shapes, multiple_of, batch_multiple_of
        )
        size = validate_optional_count(
            "buffer_size", buffer_size
        ) or bucket.get_default_buffer_size(batch_size)
        buckets = with_fields(
            buckets, buffer_size=size, sort=sort, shuffle=shuffle, drop_last=drop_last, seed=seed
        )
        order = pushdown.push_operator(
            self._order, bucket.MeasureLengths(keys, buckets.limit, too_long)
        )
        if per_block:
            return Pipeline(pushdown.push_operator(order, bucket.BucketRows(True, keys, buckets)))
        return Pipeline(pushdown.wrap_each_epoch(order, Bucket(size, buckets)))

    def take(self, count: int) -> Pipeline:
        """Keeps the first `count` rows."""
        return Pipeline(pushdown.plan_take(self._order, validate_integer("take's count", count, 0)))

    def concat(self, *others: Pipeline) -> Pipeline:
        """Gives this pipeline's rows, and then those of each of `others`."""
        orders = pushdown.unify_batching(self._list_input_orders("concat", others))
        if any(order.is_endless for order in orders[:-1]):
            raise ValueError("Only concat's last input may be endless. Write repeat after concat.")
        return Pipeline(Concat(inputs=orders))

    def __add__(self, other: Pipeline) -> Pipeline:
        return self.concat(other)

    def mux(self, *others: Pipeline) -> Pipeline:
        """Gives a row of this pipeline and of each of `others` in turn, until all have ended."""
        orders = pushdown.unify_batching(self._list_input_orders("mux", others))
        return Pipeline(Mux(tuple(map(str, range(len(orders)))), inputs=orders))

    def zip(self, *others: Pipeline) -> Pipeline:
        """Gives tuples of a row of this pipeline and of each of `others`, until one ends."""
        return Pipeline(pushdown.plan_zip(self._list_input_orders("zip", others)))

    def fork(self, num_instances: int) -> list[Pipeline]:
        """Returns `num_instances` branches that each have every row.

        Each branch computes the input again, so nothing is buffered.
        """
        return [self] * validate_integer("num_instances", num_instances, 1)

    def demux(self, num_instances: int, classifier_fn: Callable[[Any], int]) -> list[Pipeline]:
        """Returns `num_instances` branches. The one at index `classifier_fn(row)` gets the row."""
        validate_function("classifier_fn", classifier_fn)
        count = validate_integer("num_instances", num_instances, 1)
        call = object()
        return [
            self._append_operator(row_functions.Demux(classifier_fn, count, index, call))
            for index in range(count)
        ]

    def explain(self) -> str:
        """Returns a description of what runs where. It lists files, but computes no rows."""
        return explain_program(open_program(self))

    def _append_operator(self, operator: Operator) -> Pipeline:
        return Pipeline(pushdown.push_operator(self._order, operator))

    def _unbatch_order(self, unbatch_level: int) -> Order:
        return pushdown.plan_unbatch(
            self._order, validate_integer("unbatch_level", unbatch_level, -1)
        )

    def _list_input_orders(self, name: str, others: tuple[Pipeline, ...]) -> list[Order]:
        if not others:
            raise ValueError(f"{name} needs at least one other pipeline.")
        return get_orders(name, (self, *others))


def get_orders(name: str, pipelines: Iterable[Pipeline]) -> list[Order]:
    """Returns the planned tree of each of `pipelines`.

    Raises:
        TypeError: One is not a Pipeline. The message names the operator `name`.
    """
    orders = []
    for pipeline in pipelines:
        if not isinstance(pipeline, Pipeline):
            raise TypeError(f"{name} takes pipelines, not {pipeline!r}. Use from_items for a list.")
        orders.append(pipeline._order)
    return orders


def open_program(pipeline: Pipeline) -> Program:
    """Returns `pipeline` with its files listed and its operators opened.

    Raises:
        PipelineError: A source cannot be opened, or an operator cannot run on it.
    """
    return compile_tree(randomness.resolve_randomness(pipeline._order))
