"""Inputs for `pack`, and a parser for its rows."""

import itertools

from harness import to_python


def make_documents(lengths):
    """Returns documents whose ids include 0, 1 and 2, so that real tokens look like padding."""
    ids = itertools.cycle([0, 5, 1, 0, 0, 2, 70000])
    return [list(itertools.islice(ids, length)) for length in lengths]


def extract_segments(rows, key="t"):
    """Returns the tokens of each segment, and asserts that its id and positions are valid."""
    segments = []
    for row in to_python(rows):
        ids, positions = row[f"{key}_segmentation"], row[f"{key}_position"]
        runs = [(segment_id, len(list(run))) for segment_id, run in itertools.groupby(ids)]
        assert [segment_id for segment_id, _ in runs if segment_id] == list(range(1, max(ids) + 1))
        assert all(segment_id for segment_id, _ in runs[:-1])
        assert positions == [
            position * bool(segment_id) for segment_id, count in runs for position in range(count)
        ]
        segments += [
            [token for token, id_ in zip(row[key], ids, strict=True) if id_ == segment_id]
            for segment_id, _ in runs
            if segment_id
        ]
    return segments
