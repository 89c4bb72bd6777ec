"""Small files that claim to hold far more are refused within a cap on memory and on CPU time."""

import bz2
import gzip
import json
import lzma
import struct
import subprocess
import sys
import zlib

import pyarrow as pa
import pytest

from sample_images import encode_image, make_image

# Far less than any of the files would take. The cap starts once the libraries have mapped theirs.
CAPPED = """
import resource, sys, time, psutil
from feedline import pipeline as fp
read = eval("lambda path: " + sys.argv[1])
list(read(sys.argv[2]))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (768 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
for path in sys.argv[3:]:
    try:
        list(read(path))
    except fp.PipelineError as error:
        print(str(error).splitlines()[0])
"""


def list_error_messages(pipeline, valid_file, bombs):
    command = [sys.executable, "-c", CAPPED, pipeline, valid_file, *bombs]
    actual = subprocess.check_output(command, text=True).splitlines()
    assert len(actual) == len(bombs)
    return actual


def patch_bytes(data, at, layout, *values):
    struct.pack_into(layout, data := bytearray(data), at, *values)
    return bytes(data)


def make_images_with_header_size(side):
    """Files of each format whose headers say that they are that wide and high."""
    image = make_image(16, 16)
    for options in ({}, {"progressive": True}):
        for mode in ("RGB", "CMYK"):
            jpeg = encode_image(image.convert(mode), **options)
            frame = jpeg.index(b"\xff\xc2" if options else b"\xff\xc0")
            yield patch_bytes(jpeg, frame + 5, ">HH", side, side)
    png = patch_bytes(encode_image(image, "PNG"), 16, ">II", side, side)
    yield patch_bytes(png, 29, ">I", zlib.crc32(png[12:29]))
    yield patch_bytes(encode_image(image, "BMP"), 18, "<II", side, side)
    yield patch_bytes(encode_image(image, "GIF"), 6, "<HH", side, side)
    yield patch_bytes(patch_bytes(encode_image(image, "TIFF"), 18, "<I", side), 30, "<I", side)
    most = min(side, 16383)
    yield patch_bytes(encode_image(image, "WEBP"), 26, "<HH", most, most)


def test_images_with_too_many_pixels_are_refused(tmp_path):
    directories = []
    for number, data in enumerate(
        [
            encode_image(make_image()),
            *make_images_with_header_size(8200),
            *make_images_with_header_size(60000),
        ]
    ):
        directories.append(tmp_path / str(number))
        directories[-1].mkdir()
        (directories[-1] / "a.jpg").write_bytes(data)
    pipeline = "fp.read_images(path).decode_image('image').center_crop('image', 8)"
    for message in list_error_messages(pipeline, directories[0], directories[1:]):
        assert "limit" in message and str(1 << 26) in message


CODECS = {
    "gz": gzip.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}


@pytest.mark.parametrize("suffixes", ["gz zst", pytest.param("bz2 xz", marks=pytest.mark.slow)])
def test_files_that_decompress_to_gigabytes_are_refused(suffixes, tmp_path):
    paths = []
    for suffix in suffixes.split():
        for line in (b"a" * 1023 + b"\n", b"a" * 1024):
            paths.append(tmp_path / f"{len(paths)}.txt.{suffix}")
            paths[-1].write_bytes(CODECS[suffix](line * 8192) * 128)
    (valid_file := tmp_path / "valid_file.txt.gz").write_bytes(gzip.compress(b"a\n"))
    for message in list_error_messages("fp.read_text(path)", valid_file, paths):
        assert "decompresses to more than the limit" in message


@pytest.mark.slow
def test_a_tfds_tensor_that_inflates_to_a_gigabyte_is_refused(tf, tmp_path):
    packer = zlib.compressobj(1)
    bomb = b"".join(packer.compress(bytes(1 << 24)) for _ in range(64)) + packer.flush()
    tensor = {"shape": {"dimensions": ["-1"]}, "dtype": "uint8", "encoding": "zlib"}
    features = {"featuresDict": {"features": {"mask": {"tensor": tensor}}}}
    info = {"name": "a", "splits": [{"name": "train", "shardLengths": ["1"]}]}
    for name, content in (("valid_file", zlib.compress(b"1")), ("bomb", bomb)):
        (directory := tmp_path / name / "a" / "1.0.0").mkdir(parents=True)
        (directory / "features.json").write_text(json.dumps(features))
        (directory / "dataset_info.json").write_text(json.dumps(info))
        (example := tf.train.Example()).features.feature["mask"].bytes_list.value.append(content)
        with tf.io.TFRecordWriter(str(directory / "a-train.tfrecord-00000-of-00001")) as writer:
            writer.write(example.SerializeToString())
    pipeline = "fp.read_tfds('a', 'train', data_dir=path)"
    (message,) = list_error_messages(pipeline, tmp_path / "valid_file", [tmp_path / "bomb"])
    assert f"larger than {256 << 20} bytes" in message
