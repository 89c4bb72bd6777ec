from pathlib import Path

from source_helpers import write_file

write_file(Path("reviews/0.csv"), "stars,body\n5,Good\n")
