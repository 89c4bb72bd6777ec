from pathlib import Path

from sample_images import make_image

for split in ("train", "val"):
    for name in ("ant", "bee"):
        Path(f"imagenet/{split}/{name}").mkdir(parents=True)
        make_image().save(f"imagenet/{split}/{name}/0.jpg")
