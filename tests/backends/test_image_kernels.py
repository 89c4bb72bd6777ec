"""The compiled image kernels against libjpeg-turbo, Pillow and their fallbacks."""

import ctypes
import math
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest
import simplejpeg
import xxhash
from PIL import Image

from feedline.backends.image import decode, flip, flip_kernel, resize, resize_kernel
from feedline.backends.image.jpeg import color, header, kernel_loader, partial_decode, scan
from feedline.backends.image.resize import resize_image
from sample_images import encode_image, make_image

LOADERS = (kernel_loader.load_region_decoder, resize._load_kernel, flip._load_kernel)
# From release 0.1.0. Users' caches and resumed runs hold such pixels.
RELEASED_DIGEST = "0eeabeb1ba4bb4bd"


@pytest.fixture
def guarded_empty(monkeypatch):
    """Makes `np.empty` return garbage next to a guard page, so an out-of-bounds access crashes."""
    mprotect, rng, page = ctypes.CDLL(None).mprotect, np.random.default_rng(0), mmap.PAGESIZE

    def allocate_guarded(shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
        for guard in (memory[:page], memory[-page:]):
            assert mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
        array = memory[page : page + size] if rng.integers(2) else memory[-page - size : -page]
        array[:] = rng.integers(256)
        return array.view(dtype).reshape(shape)

    class GuardedNumpy:
        def __getattr__(self, name):
            return allocate_guarded if name == "empty" else getattr(np, name)

    assert all(load() for load in LOADERS)  # Compiling needs the real module.
    for module in (partial_decode, resize_kernel):
        monkeypatch.setattr(module, "np", GuardedNumpy())
    return allocate_guarded


@pytest.fixture
def unchecked_kernels():
    """Makes each kernel's next use run its self-check, both in the test and after it."""
    assert all(load() for load in LOADERS)  # Compiles them before the test patches anything.
    for load in LOADERS:
        load.cache_clear()
    yield
    for load in LOADERS:
        load.cache_clear()


def make_random_jpeg(rng, max_side=120):
    image = make_image(*rng.integers(1, max_side, 2).tolist(), seed=rng.integers(99))
    if rng.random() < 0.3:  # Noise fills blocks to their end, and needs the long codes.
        image = Image.fromarray(rng.integers(0, 2, (image.height, image.width, 3), np.uint8) * 255)
    options = [{}, {"optimize": True}, {"restart_marker_blocks": int(rng.integers(1, 9))}]
    return encode_image(
        image.convert("L") if rng.random() < 0.2 else image,
        quality=int(rng.choice([5, 50, 75, 95, 100])),
        subsampling=int(rng.integers(3)),
        **options[rng.integers(3)],
    )


def draw_range(rng, size):
    return sorted(rng.choice(size + 1, 2, replace=False).tolist())


def draw_box(rng, height, width):
    """Returns a box whose edges are multiples of a quarter pixel."""
    (top, bottom), (left, right) = draw_range(rng, 4 * height), draw_range(rng, 4 * width)
    return left / 4, top / 4, right / 4, bottom / 4


def decode_random_region(rng, data, jpeg):
    """Returns the pixels of a random box or None, its slices in the image, and the shrink."""
    shrinks = [factor for factor in (1, 1, 2, 4, 8) if factor == 1 or min(jpeg[:2]) >= 8 * factor]
    shrink = int(rng.choice(shrinks))
    (top, bottom), (left, right) = (draw_range(rng, -(-side // shrink)) for side in jpeg[:2])
    box, slices = (left, top, right, bottom), np.s_[top:bottom, left:right]
    if (region := partial_decode.decode_region(data, jpeg, box, shrink, jpeg.height)) is None:
        return None, slices, shrink
    pixels, x, y = region
    return pixels[top - y : bottom - y, left - x : right - x], slices, shrink


def decode_with_libjpeg(data, jpeg, shrink):
    height, width = (-(-side // shrink) for side in jpeg[:2])
    size_options = {"min_height": height, "min_width": width} if shrink > 1 else {}
    return simplejpeg.decode_jpeg(data, **size_options)


def test_decoded_regions_equal_libjpeg(guarded_empty):
    rng, shrinks = np.random.default_rng(0), set()
    for _ in range(250):
        jpeg = header.read_header(data := make_random_jpeg(rng))
        for _ in range(4):
            pixels, slices, shrink = decode_random_region(rng, data, jpeg)
            if pixels is None:
                is_422 = dict(jpeg.segments)[header.BASELINE][2] == 0x21
                assert jpeg.width <= 4 or (shrink == 8 and is_422)
            else:
                assert np.array_equal(pixels, decode_with_libjpeg(data, jpeg, shrink)[slices])
                shrinks.add(shrink)
    assert shrinks == {1, 2, 4, 8}


@pytest.mark.parametrize("file_count", [150, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_mutated_file_gets_the_pixels_of_libjpeg_or_is_left_to_it(guarded_empty, file_count):
    rng, outcomes = np.random.default_rng(1), []
    for _ in range(file_count):
        scan_offset = header.read_header(original := make_random_jpeg(rng)).scan_offset
        for stop in [scan_offset, len(original)] * 5:
            data, offset = bytearray(original), rng.integers(20, stop)  # After JFIF's version.
            replacement = [rng.choice([0, 255, rng.integers(256)])]
            data[offset : offset + rng.choice([0, 1, 1, 1, 9])] = replacement
            jpeg = header.read_header(data := bytes(data))
            if jpeg and 0 < jpeg.height * jpeg.width < 1 << 20:
                pixels, slices, shrink = decode_random_region(rng, data, jpeg)
                outcomes.append(pixels is not None)
                if pixels is not None:
                    assert np.array_equal(pixels, decode_with_libjpeg(data, jpeg, shrink)[slices])
    assert 0.1 < np.mean(outcomes) < 0.9


@pytest.mark.parametrize("option", ["keep_rgb", "progressive"])
def test_rgb_and_progressive_files_are_left_to_libjpeg(option):
    jpeg = header.read_header(data := encode_image(make_image(), **{option: True}))
    assert partial_decode.decode_region(data, jpeg, (0, 0, 8, 8), 1, 120) is None


def test_resize_equals_its_fallback_and_is_within_one_level_of_pillow(guarded_empty):
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = (*rng.integers(1, rng.choice([12, 200]), 2).tolist(), 3)
        (pixels := guarded_empty(shape, np.uint8))[:] = rng.integers(0, 256, shape)
        left, top, right, bottom = box = draw_box(rng, *shape[:2])
        out = guarded_empty((*rng.integers(1, 80, 2), 3), np.uint8)
        resize_image(pixels, box, out)
        resize._resize_with_numpy(pixels, box, fallback := np.zeros_like(out))
        assert np.array_equal(out, fallback)
        x, y = int(left), int(top)
        cropped = Image.fromarray(pixels[y : math.ceil(bottom), x : math.ceil(right)])
        box = (left - x, top - y, right - x, bottom - y)
        expected = cropped.resize(out.shape[1::-1], Image.Resampling.BILINEAR, box)
        assert np.abs(out - np.asarray(expected, int)).max() <= 1


def test_a_box_outside_the_image_is_rejected():
    data, out = encode_image(make_image(8, 8)), np.empty((4, 4, 3), np.uint8)
    with pytest.raises(ValueError, match="not inside"):
        partial_decode.decode_region(data, header.read_header(data), (0, 0, 8, 9), 1, 8)
    with pytest.raises(ValueError, match="not inside"):
        resize_image(np.zeros((8, 8, 3), np.uint8), (-1, 0, 8, 8), out)


def digest_resized_noise():
    noise = (np.arange(900 * 700 * 3) ** 2 % 65521).astype(np.uint8).reshape(900, 700, 3)
    digest = xxhash.xxh3_64()
    for step in range(40):
        out = np.empty((1 + 7 * step, 300 - 7 * step, 3), np.uint8)
        resize_image(noise, (step * 2.25, step * 3.5, 700 - step * 13, 900 - step * 17.125), out)
        digest.update(out)
    return digest.hexdigest()


@pytest.mark.parametrize("is_compiled", [True, False])
def test_resized_pixels_do_not_change_between_releases(monkeypatch, is_compiled):
    if not is_compiled:
        monkeypatch.setattr(resize, "_load_kernel", lambda: None)
    assert digest_resized_noise() == RELEASED_DIGEST


def process_random_jpegs(file_count):
    """Returns a digest of each file's decoded, cropped and flipped pixels."""
    rng, digests = np.random.default_rng(2), []
    for index in range(file_count):
        data = make_random_jpeg(rng, max_side=rng.choice([9, 120]))
        if index % 3 == 0:  # An unknown JFIF version, which libjpeg warns about.
            data = data[:11] + b"\x03" + data[12:]
        pixels = decode.decode_image(data)
        flip.flip_image(pixels, flipped := np.zeros_like(pixels))
        digest = xxhash.xxh3_64(flipped)
        for max_size in (2, 4, 12, 60):
            box = draw_box(rng, *pixels.shape[:2])
            out = np.zeros((*rng.integers(1, max_size, 2), 3), np.uint8)
            decode.crop_image(data, lambda *_, box=box: box, out)
            digest.update(out)
        digests.append(digest.hexdigest())
    return digests


def test_self_checks_pass_and_compile_every_signature_in_use(unchecked_kernels, caplog):
    process_random_jpegs(20)
    read_only = np.broadcast_to(np.uint8(7), (40, 40, 3))
    resize_image(read_only, (0, 0, 40, 40), np.empty((8, 8, 3), np.uint8))
    flip.flip_image(read_only, np.empty((40, 40, 3), np.uint8))
    assert not caplog.records
    kernels = [scan.unstuff_scan, scan.decode_scan, color.convert_to_rgb, flip_kernel._flip_rows]
    kernels += [resize_kernel._compute_weights, resize_kernel._resize_strips]
    assert [len(kernel.signatures) for kernel in kernels] == [1] * len(kernels)


def raise_compile_error(*_):
    raise RuntimeError("LLVM rejected the module")


def write_zeros(*arguments):
    arguments[-1][:] = 0


@pytest.mark.parametrize(
    ("broken_kernel", "reason", "file_count"),
    [(raise_compile_error, "LLVM rejected", 200), (write_zeros, "pixels differ", 10)],
)
def test_broken_kernels_are_logged_once_and_pixels_do_not_change(
    unchecked_kernels, monkeypatch, caplog, broken_kernel, reason, file_count
):
    expected = process_random_jpegs(file_count)
    monkeypatch.setattr(color, "convert_to_rgb", broken_kernel)
    monkeypatch.setattr(resize_kernel, "_resize_strips", broken_kernel)
    monkeypatch.setattr(flip_kernel, "_flip_rows", broken_kernel)
    for load in LOADERS:
        load.cache_clear()
    assert process_random_jpegs(file_count) == expected
    assert [reason in message for message in caplog.messages] == [True] * len(LOADERS)


def run_python(code, **environment):
    """Runs `code` in a new process, in which `tests` is this module."""
    setup = f"import runpy, types\ntests = types.SimpleNamespace(**runpy.run_path({__file__!r}))\n"
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", setup + code]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def test_images_are_processed_if_numba_cannot_be_imported():
    code = """
import sys
sys.modules["numba"] = sys.modules["llvmlite"] = None
import numpy as np
from feedline.backends.image import decode, flip
data = sys.stdin.buffer.read()
cropped, flipped = np.zeros((2, 20, 20, 3), np.uint8)
for _ in range(2):
    decode.crop_image(data, lambda *_: (9, 9, 99, 99), cropped)
    flip.flip_image(cropped, flipped)
sys.stdout.buffer.write(flipped)
"""
    data, expected = encode_image(make_image()), np.zeros((20, 20, 3), np.uint8)
    decode.crop_image(data, lambda *_: (9, 9, 99, 99), expected)
    result = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
    assert result.stdout == expected[:, ::-1].tobytes(), result.stderr
    assert result.stderr.count(b"failed its self-check") == len(LOADERS)


@pytest.mark.slow
def test_pixels_are_the_same_without_cpu_specific_instructions(tmp_path):
    code = "assert all(load() for load in tests.LOADERS); print(tests.digest_resized_noise())"
    digest = run_python(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    assert digest == RELEASED_DIGEST
