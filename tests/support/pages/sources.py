from pathlib import Path

import numpy as np

from source_helpers import frame_record, make_example, make_megatron_files, write_file

ids = np.arange(5000, dtype="<u2")
write_file(Path("crawl/0.gz"), Path("data/train-1.json.gz").read_bytes())
write_file(Path("reviews/0.csv"), "stars,body\n5,Good\n")
write_file(
    Path("train.tfrecord-0"), frame_record(make_example(label=[1], text=[b"Good"], ids=[7, 8]))
)
write_file(Path("packed.tfrecord"), frame_record(make_example(ids=[ids.tobytes()])))
write_file(Path("train.bin"), ids.tobytes())
for suffix, data in zip(("idx", "bin"), make_megatron_files([[ids]]), strict=True):
    write_file(Path(f"pile_text_document.{suffix}"), data)
