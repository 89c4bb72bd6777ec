"""Image operators and directories, compared with Pillow on files that Pillow wrote."""

import io
import struct
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, PngImagePlugin

from feedline import pipeline as fp
from feedline.backends.image import decode
from feedline.backends.image.jpeg import color
from feedline.client import Loader
from harness import list_rows, to_python
from sample_images import encode_image, make_image
from source_helpers import get_error_message, read_rows_and_drops


def make_decoded_source(files, **options):
    return fp.from_items([{"image": data} for data in files]).decode_image("image", **options)


def list_images(pipeline):
    return [row["image"] for row in pipeline]


def compute_mean_error(actual, expected):
    assert actual.dtype == np.uint8 and actual.shape == np.shape(expected)
    return np.abs(actual - np.asarray(expected, float)).mean()


BASELINE_JPEG = encode_image(make_image())
IMAGE_FILES = {
    "4:2:0": BASELINE_JPEG,
    "4:2:2": encode_image(make_image(), subsampling=1),
    "4:4:4": encode_image(make_image(), subsampling=0),
    "odd size": encode_image(make_image(119, 157)),
    "gray": encode_image(make_image().convert("L")),
    "cmyk": encode_image(make_image().convert("CMYK")),
    "progressive": encode_image(make_image(), progressive=True),
    "restarts": encode_image(make_image(), restart_marker_rows=1),
    "bytes after the end": BASELINE_JPEG + b"\0camera notes",
    "bytes before the end": BASELINE_JPEG[:-2] + bytes(40) + BASELINE_JPEG[-2:],
    "bytes in the header": BASELINE_JPEG.replace(b"\xff\xda", b"\1\2\xff\xda", 1),
    "thumbnail": encode_image(make_image(), comment=encode_image(make_image(16, 16))),
    "png": encode_image(make_image(), "PNG"),
    "alpha": encode_image(make_image().convert("RGBA"), "PNG"),
    "gray alpha": encode_image(make_image().convert("LA"), "PNG"),
    "palette": encode_image(make_image().convert("P"), "PNG", transparency=bytes(range(9))),
    "webp": encode_image(make_image(), "WEBP"),
    "gif": encode_image(make_image(), "GIF"),
}


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("kind", IMAGE_FILES)
def test_every_format_decodes_and_crops_as_in_pillow(kind):
    expected = Image.open(io.BytesIO(IMAGE_FILES[kind])).convert("RGB")
    (decoded,) = list_images(make_decoded_source([IMAGE_FILES[kind]]))
    assert compute_mean_error(decoded, expected) < 0.5
    (cropped,) = list_images(
        make_decoded_source([IMAGE_FILES[kind]]).center_crop("image", 64, fraction=0.75)
    )
    side = 0.75 * expected.height
    left, top = (expected.width - side) / 2, (expected.height - side) / 2
    box = (left, top, left + side, top + side)
    assert (
        compute_mean_error(cropped, expected.resize((64, 64), Image.Resampling.BILINEAR, box)) < 0.5
    )


def test_sixteen_bits_are_scaled_and_not_clipped():
    ramp = np.arange(0, 65536, 256, np.uint16).reshape(16, 16)
    (actual,) = list_images(make_decoded_source([encode_image(Image.fromarray(ramp), "PNG")]))
    assert (actual == (ramp // 256)[..., None]).all()


def build_gray_tiff(samples, width, bit_depth, photometric=1, sample_format=1):
    """Returns an uncompressed TIFF of one row, in layouts that Pillow does not write."""
    tags = {256: width, 257: 1, 258: bit_depth, 262: photometric, 273: 8, 279: len(samples)}
    tags[339] = sample_format
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(samples)) + samples + directory


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (build_gray_tiff(bytes.fromhex("00000f800fff"), 4, 12), [0, 0, 128, 255]),
        (build_gray_tiff(struct.pack("<3H", 0, 0x4000, 0xFFFF), 3, 16), [0, 64, 255]),
        (build_gray_tiff(struct.pack("<3H", 0, 0x4000, 0xFFFF), 3, 16, 0), [255, 191, 0]),
        (build_gray_tiff(bytes([0, 64, 255, 255]), 4, 8, 0), [255, 191, 0, 0]),
    ],
    ids=["12-bit", "16-bit", "16-bit white is zero", "8-bit white is zero"],
)
def test_gray_tiff_is_scaled_by_its_bit_depth_and_polarity(data, expected):
    assert list_images(make_decoded_source([data]))[0].tolist() == [
        [[value] * 3 for value in expected]
    ]


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "RGB", {}),
        ("JPEG", "CMYK", {}),
        ("PNG", "RGB", {}),
        ("WEBP", "RGB", {}),
        ("TIFF", "RGB", {}),
        ("TIFF", "P", {}),
        ("TIFF", "I;16", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}),
        ("TIFF", "YCbCr", {"compression": "tiff_lzw"}),
        ("TIFF", "YCbCr", {"compression": "jpeg"}),
    ],
)
def test_orientation_is_ignored_in_every_format(kind, mode, options):
    image = make_image(16, 24)
    gray16 = Image.fromarray(np.asarray(image, np.uint16)[..., 0] << 8)
    image = gray16 if mode == "I;16" else image.convert(mode)
    files = []
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        files.append(encode_image(image, kind, exif=exif, **options))
    expected, *actual = list_images(make_decoded_source(files))
    assert expected.shape == (16, 24, 3)
    assert [np.array_equal(pixels, expected) for pixels in actual] == [True] * 7


def test_large_png_metadata_does_not_affect_the_pixels():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * (2 << 20), zip=True)
    text.add_itxt("XML:com.adobe.xmp", "x" * (2 << 20), zip=True)
    files = [
        encode_image(make_image(), "PNG", icc_profile=bytes(2 << 20)),
        encode_image(make_image(), "PNG", pnginfo=text),
    ]
    assert np.array_equal(list_images(make_decoded_source(files)), [make_image()] * 2)


@pytest.mark.parametrize("fused", [False, True])
def test_hugging_face_image_columns_are_decoded(tmp_path, fused):
    def decode_source(source, **options):
        decoded = source.decode_image("image", **options)
        return decoded.center_crop("image", 8) if fused else decoded

    def read_column(*values):
        pq.write_table(pa.table({"image": values}), tmp_path / "a.parquet")
        return fp.read_parquet(tmp_path / "a.parquet")

    value = {"bytes": BASELINE_JPEG, "path": "a.jpg"}
    expected = to_python(list(decode_source(fp.from_items([{"image": BASELINE_JPEG}]))))
    assert to_python(list(decode_source(read_column(value)))) == expected
    with_nulls = read_column(None, value, {"bytes": None, "path": None})
    assert "field 'image' is None" in get_error_message(decode_source(with_nulls))
    assert read_rows_and_drops(decode_source(with_nulls, on_error="skip")) == (
        expected,
        {"corrupt": 2},
    )
    path_only = read_column(value, {"bytes": None, "path": "b.jpg"})
    assert "path 'b.jpg' but no bytes" in get_error_message(
        decode_source(path_only, on_error="skip")
    )


@pytest.mark.parametrize("kind", ["4:2:0", "4:4:4", "odd size", "gray", "restarts"])
def test_a_fused_crop_has_the_pixels_of_a_crop_of_the_whole_image(kind):
    decoded = [
        {"image": image} for image in list_images(make_decoded_source([IMAGE_FILES[kind]] * 60))
    ]
    fused = make_decoded_source([IMAGE_FILES[kind]] * 60).random_resized_crop("image", (70, 90))
    unfused = fp.from_items(decoded).random_resized_crop("image", (70, 90))
    assert np.array_equal(list_images(fused), list_images(unfused))


@pytest.mark.parametrize(("size", "downscale_factor"), [(300, 1), (200, 2), (100, 4), (40, 8)])
def test_a_crop_decodes_only_its_box_at_the_lowest_sufficient_scale(
    size, downscale_factor, monkeypatch
):
    data, shapes, convert = encode_image(make_image(803, 1001)), [], color.convert_to_rgb

    def record_shape(planes, *others):
        shapes.append(planes.shape[1:])
        convert(planes, *others)

    monkeypatch.setattr(color, "convert_to_rgb", record_shape)
    monkeypatch.setattr(decode, "_decode_with_libjpeg", None)
    (actual,) = list_images(make_decoded_source([data]).center_crop("image", size, fraction=0.5))
    ((height, width),) = shapes
    assert 400 <= height * downscale_factor <= 432 and width <= 432 / downscale_factor + 64
    box = (299.75, 200.75, 701.25, 602.25)
    expected = Image.open(io.BytesIO(data)).resize((size, size), Image.Resampling.BILINEAR, box)
    assert compute_mean_error(actual, expected) < 0.5 + 0.6 * downscale_factor


def test_random_boxes_keep_their_bounds_and_change_with_seed_and_epoch():
    # A pixel's red is its column and its green its row, so that a crop identifies its box.
    grid = np.dstack([*np.meshgrid(np.arange(250), np.arange(200)), np.zeros((200, 250))])
    source = fp.from_items([{"image": grid.astype(np.uint8)}] * 100).repeat(2)

    def sample_boxes(seed):
        crops = source.random_resized_crop("image", 200, scale=(0.1, 0.5), seed=seed)
        return np.array(
            [[*crop[0, 0, :2], *crop[-1, -1, :2] + 1] for crop in list_images(crops)], int
        )

    left, top, right, bottom = (actual := sample_boxes(0)).T
    area, ratio = (right - left) * (bottom - top) / 50_000, (right - left) / (bottom - top)
    assert 0.098 < area.min() < 0.12 and 0.48 < area.max() < 0.505
    assert 0.73 < ratio.min() < 0.78 and 1.29 < ratio.max() < 1.36
    assert left.min() < 5 and top.min() < 5 and right.max() > 245 and bottom.max() > 195
    assert len({*map(tuple, actual), *map(tuple, sample_boxes(1))}) == 400
    assert (actual == sample_boxes(0)).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2), (17, 23)])
def test_images_of_extreme_shapes_crop(shape):
    source = make_decoded_source([encode_image(Image.new("RGB", shape, (200, 100, 50)))] * 20)
    for size in (1, (3, 7), 32):
        for crops in (source.random_resized_crop("image", size), source.center_crop("image", size)):
            assert np.abs(np.array(list_images(crops), int) - (200, 100, 50)).max() <= 2


@pytest.mark.parametrize("width", [12, 37])
@pytest.mark.parametrize("dense", [False, True])
def test_random_flip_flips_half_the_images_and_not_a_copied_field(dense, width):
    source = make_decoded_source([encode_image(make_image(8, width))] * 200)
    source = source.center_crop("image", (8, width)) if dense else source
    rows = list(source.rekey({"image": "image", "copy": "image"}).random_flip("image"))
    original = list_images(source)[0]
    mirrored = sum(np.array_equal(row["image"], original[:, ::-1]) for row in rows)
    assert 70 < mirrored < 130
    assert sum(np.array_equal(row["image"], original) for row in rows) == 200 - mirrored
    assert all(np.array_equal(row["copy"], original) for row in rows)


def make_jpeg_with_size(height, width):
    offset = BASELINE_JPEG.index(b"\xff\xc0") + 5
    return BASELINE_JPEG[:offset] + struct.pack(">HH", height, width) + BASELINE_JPEG[offset + 4 :]


LAST_SCAN = IMAGE_FILES["progressive"][IMAGE_FILES["progressive"].rindex(b"\xff\xda") :][:11]
CORRUPT_FILES = {
    "are not JPEG, PNG": b"<html>404</html>",
    "its 0 bytes": b"",
    "an AVIF image, and the supported": encode_image(make_image(8, 8), "AVIF"),
    "a JPEG 2000 image, and the supported": encode_image(make_image(8, 8), "JPEG2000"),
    "a TIFF image with an unsupported bit depth": build_gray_tiff(bytes(10), 8, 10),
    "signed, floating-point": build_gray_tiff(bytes(2), 2, 8, sample_format=2),
    "cut short": BASELINE_JPEG[:-200],
    "JPEG is damaged": BASELINE_JPEG[:1000] + BASELINE_JPEG[-2:],
    "it is damaged": IMAGE_FILES["png"][:2000],
    "60000 x 60000 pixels": make_jpeg_with_size(60000, 60000),
    "limit of 500 scans": IMAGE_FILES["progressive"][:-2] + LAST_SCAN * 600 + b"\xff\xd9",
    "9000 x 9000 pixels": encode_image(Image.new("1", (9000, 9000)), "PNG"),
}


@pytest.mark.parametrize("message", CORRUPT_FILES)
@pytest.mark.parametrize("fused", [False, True])
def test_a_corrupt_image_is_rejected_or_skipped(message, fused):
    def read_images(**options):
        source = make_decoded_source(
            [BASELINE_JPEG, CORRUPT_FILES[message], BASELINE_JPEG], **options
        )
        return list_images(source.center_crop("image", 8, fraction=0.5) if fused else source)

    with pytest.raises(fp.PipelineError, match=f"record 1: .*{message}.*on_error='skip'"):
        read_images()
    assert len(read_images(on_error="skip")) == 2


def test_skipping_stops_at_max_errors():
    files = [b"", BASELINE_JPEG, b"", b""]
    assert len(list_images(make_decoded_source(files, on_error="skip", max_errors=3))) == 1
    with pytest.raises(fp.PipelineError, match=r"record 3: .*max_errors=2"):
        list_images(make_decoded_source(files, on_error="skip", max_errors=2))


@pytest.mark.parametrize("cropped", [False, True])
def test_max_errors_bounds_an_epoch_and_a_higher_one_resumes(cropped):
    def make_pipeline(max_errors):
        records = [{"image": BASELINE_JPEG if index % 4 else b""} for index in range(20)]
        source = fp.from_items(records, block_size=4)
        decoded = source.decode_image("image", on_error="skip", max_errors=max_errors)
        return decoded.random_resized_crop("image", 4) if cropped else decoded

    with pytest.raises(fp.PipelineError, match="has 5 bad records in this epoch"):
        list(make_pipeline(4))
    if cropped:
        with Loader(make_pipeline(4), batch_size=3) as loader:
            first, state = next(loader), loader.get_state()
        with Loader(make_pipeline(5), batch_size=3) as loader:
            loader.set_state(state, allow="operators")
            assert list_rows([first, *loader]) == to_python(list(make_pipeline(5)))


def test_mutated_files_give_pixels_or_an_image_error(monkeypatch):
    rng, outcomes = np.random.default_rng(0), set()
    list_images(
        make_decoded_source([BASELINE_JPEG]).center_crop("image", 8)
    )  # Compiles, which needs the real np.empty.
    for data in [
        BASELINE_JPEG,
        IMAGE_FILES["progressive"],
        IMAGE_FILES["restarts"],
        IMAGE_FILES["png"],
    ] * 150:
        mutated = bytearray(data[: rng.choice([len(data), rng.integers(1, 700)], p=[0.8, 0.2])])
        for offset in rng.integers(0, min(700, len(mutated)), 2):
            mutated[offset] = rng.choice([0, 1, 255, rng.integers(256)])
        results = []
        for fill in (0, 255):  # A pixel that the decoder left unwritten would differ.
            monkeypatch.setattr(np, "empty", lambda shape, kind, v=fill: np.full(shape, v, kind))
            out = np.zeros((8, 8, 3), np.uint8)
            try:
                decode.crop_image(bytes(mutated), lambda h, w: (0, 0, w, h / 2), out)
                results.append(out.tobytes())
            except decode.ImageError:
                results.append(None)
        assert results[0] == results[1]
        outcomes.add(results[0] is None)
    assert outcomes == {True, False}


def test_invalid_calls_raise_descriptive_errors(monkeypatch):
    source = fp.from_items([{"image": BASELINE_JPEG}])
    with pytest.raises(fp.PipelineError, match=r"Write decode_image\('image'\) first"):
        list(source.center_crop("image", 8))
    with pytest.raises(ValueError, match=r"scale must be .* <= 1, not \(0.5, 2\)"):
        source.random_resized_crop("image", 8, scale=(0.5, 2))
    monkeypatch.delitem(sys.modules, "feedline.backends.image.decode")
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ModuleNotFoundError, match=r'simplejpeg.*pip install ".\[images\]"'):
        list(source.decode_image("image"))


@pytest.fixture
def image_directory(tmp_path):
    for index in range(30):
        name = f"{['cat', 'ant', 'bee/deep'][index % 3]}/{index:02}.{['jpg', 'JPEG'][index % 2]}"
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(
            encode_image(make_image(40, 50, index), "JPEG" if index else "PNG")
        )
    for file_name in ("README.txt", "cat/._00.jpg", "cat/Thumbs.db"):
        (tmp_path / file_name).write_text("not an image")
    return tmp_path


def test_a_directory_gives_each_image_with_its_class(image_directory):
    paths = sorted(image_directory.rglob("[0-9]*"))
    assert to_python(list(fp.read_images(image_directory, block_size=7))) == [
        {"image": path.read_bytes(), "label": index // 10, "index": index}
        for index, path in enumerate(paths)
    ]
    selected = fp.read_images(image_directory, classes=["dog", "cat", "ant"])
    assert [row["label"] for row in selected] == [2] * 10 + [1] * 10
    assert next(iter(fp.read_images(image_directory / "ant"))).keys() == {"image", "index"}


def test_an_invalid_directory_raises_a_descriptive_error(image_directory):
    with pytest.raises(fp.PipelineError, match="No such file"):
        list(fp.read_images(image_directory / "dog"))
    with pytest.raises(fp.PipelineError, match="found no file"):
        list(fp.read_images(image_directory, classes=["dog"]))
    rows = iter(fp.read_images(image_directory, block_size=1))
    (image_directory / "ant/01.JPEG").write_bytes(b"")
    with pytest.raises(fp.PipelineError, match=r"01\.JPEG was changed"):
        next(rows)
    with pytest.raises(fp.PipelineError, match=r"ant/01\.JPEG: its 0 bytes"):
        list(fp.read_images(image_directory).decode_image("image"))
    (image_directory / "stray.png").write_bytes(b"")
    with pytest.raises(fp.PipelineError, match=r"cannot label 'stray\.png'"):
        list(fp.read_images(image_directory))


def test_a_loader_gives_the_rows_of_the_pipeline_and_counts_corrupt_images(image_directory):
    (image_directory / "ant/01.JPEG").write_bytes(BASELINE_JPEG[:-200])
    pipeline = (
        fp.read_images(image_directory, block_size=4)
        .shuffle(seed=1)
        .repeat(2)
        .decode_image("image", on_error="skip")
        .random_resized_crop("image", 16)
        .random_flip("image")
    )
    with Loader(pipeline, batch_size=8, processes=1) as loader:
        batches = list(loader)
        assert loader.stats().dropped == {"corrupt": 2}
    assert (batches[0]["image"].dtype, batches[0]["image"].shape) == (np.uint8, (8, 16, 16, 3))
    assert list_rows(batches) == to_python(list(pipeline))
    indices = [row["index"] for row in list_rows(batches)]
    assert sorted(indices[:29]) == sorted(indices[29:]) == list(range(1, 30))
    assert indices[:29] != indices[29:]
