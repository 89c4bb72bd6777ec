import shutil

for split in ("train", "validation"):
    shutil.copy("data/train-1.json.gz", f"c4-{split}.00000.json.gz")
shutil.copy("spiece.model", "c4.model")
