"""The page's URLs become local directories, such as s3/corpus. tests/storage/ tests the stores."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from source_helpers import make_tar, write_file

shutil.copytree("data", "s3/corpus/c4")
for shard in range(128):
    write_file(Path(f"https/example.com/x-{shard:03}.tar"), make_tar([(f"{shard}.txt", b"Text")]))
shutil.copytree("data", "hf/datasets/allenai/c4@main/en")
Path("gs/corpus").mkdir(parents=True)
for name in "abc":
    pq.write_table(pa.table({"text": [name]}), f"gs/corpus/{name}.parquet")
write_file(Path("train-files.txt"), "data/train-1.json.gz\n")
