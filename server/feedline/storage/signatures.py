"""Identifies a file's format from its first bytes, so that a reader that rejects it can name it."""

import re
from typing import NamedTuple

# A tar archive has its signature after the first member's name and attributes.
SIGNATURE_BYTES = 265


class FileFormat(NamedTuple):
    description: str  # Completes "the file is ...".
    advice: str  # How to read such a file.

    @property
    def is_supported_image(self) -> bool:
        return self.advice is _READ_IMAGE


_EXTRACT = "Extract the files in it first"
_DECOMPRESS = "Decompress it first. One layer of gzip, zstd, bzip2 or xz is supported"
_EXPORT = "Export its records to Parquet, JSON Lines or CSV"
_READ_IMAGE = "Use read_images"
_CONVERT_IMAGE = "Convert it to JPEG or PNG, and use read_images"

# No signature is plain text alone: a CSV header may well start with "PAR1" or "ORC".
_SIGNATURES = (
    (rb"PK(\x03\x04|\x05\x06|\x07\x08)", "a zip archive", f"{_EXTRACT}, or save a workbook as CSV"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _EXTRACT),
    (rb"Rar!\x1a\x07", "a RAR archive", _EXTRACT),
    (rb".{257}ustar(\x0000|  \x00)", "a tar archive", f"{_EXTRACT}, or use read_webdataset"),
    (rb"\x1f\x8b\x08", "compressed with gzip", _DECOMPRESS),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _DECOMPRESS),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", _DECOMPRESS),
    (rb"\xfd7zXZ\x00", "compressed with xz", _DECOMPRESS),
    (rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", "compressed with LZ4", _DECOMPRESS),
    (rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY\x00", "compressed with Snappy", _DECOMPRESS),
    (rb"\x5d\x00\x00..(\xff{8}|.{5}\x00{3})", "compressed with LZMA", _DECOMPRESS),
    (rb"LZIP\x01", "compressed with lzip", _DECOMPRESS),
    (rb"\x89LZO\x00", "compressed with lzop", _DECOMPRESS),
    (rb"\x1f\x9d", "compressed with Unix compress", _DECOMPRESS),
    (rb"\x78\x9c", "compressed with zlib", _DECOMPRESS),
    (rb"PAR1\x15", "a Parquet file", "Use read_parquet"),
    (rb"ARROW1\x00\x00|\xff{4}...\x00", "an Arrow file", "Use read_arrow"),
    (rb"(?!\x00{3})...\x00{5}.{4}\n", "a TFRecord file", "Use read_tfrecord"),
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "an ArrayRecord file", "Use read_array_record"),
    (rb"\x93NUMPY", "a NumPy array", "Use read_tokens if it holds token ids"),
    (rb"Obj\x01[\x01-\x08]", "an Avro file", _EXPORT),
    (rb"ORC.{0,2}\x00", "an ORC file", _EXPORT),
    (rb"\x89HDF\r\n", "an HDF5 file", _EXPORT),
    (rb"SQLite format 3\x00", "an SQLite database", _EXPORT),
    (rb"\x80[\x04\x05]\x95", "a Python pickle", _EXPORT),
    (rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an Excel or other Office document", _EXPORT),
    (rb"%PDF-\d\.\d\s+%[\x80-\xff]", "a PDF document", "Extract its text first"),
    (rb"\xff\xd8\xff", "a JPEG image", _READ_IMAGE),
    (rb"\x89PNG\r\n", "a PNG image", _READ_IMAGE),
    (rb"RIFF.{4}WEBPVP8", "a WebP image", _READ_IMAGE),
    (rb"II[*+]\x00|MM\x00[*+]", "a TIFF image", _READ_IMAGE),
    (rb"\x00...ftypavi[fs]", "an AVIF image", _CONVERT_IMAGE),
    (rb"\x00...ftyp(hei[cx]|hev[cx]|m[is]f1)", "a HEIF image", _CONVERT_IMAGE),
    (rb"\x00{3}\x0cJXL ", "a JPEG XL image", _CONVERT_IMAGE),
    (rb"\x00{3}\x0cjP  |\xff\x4f\xff\x51", "a JPEG 2000 image", _CONVERT_IMAGE),
    (rb"\x00{128}DICM", "a DICOM image", _CONVERT_IMAGE),
    (
        # Without a byte-order mark, ASCII in these encodings is valid UTF-8 that is full of NULs.
        rb"\xff\xfe|\xfe\xff|\x00\x00\xfe\xff|\x00?([\t-~]\x00){3}|\x00{0,3}([\t-~]\x00{3}){2}",
        "UTF-16 or UTF-32",
        "Convert it to UTF-8, for example with iconv",
    ),
)
_PATTERN = re.compile(
    b"|".join(b"(?P<f%d>%b)" % (index, entry[0]) for index, entry in enumerate(_SIGNATURES)),
    re.DOTALL,
)


def identify_format(head: bytes) -> FileFormat | None:
    """Returns the format whose signature `head` starts with, or None. UTF-8 text has none.

    `head` is at least the first `SIGNATURE_BYTES` of the file, or all of a shorter one.
    """
    match = _PATTERN.match(head)
    if match is None or match.lastgroup is None:
        return None
    return FileFormat(*_SIGNATURES[int(match.lastgroup.removeprefix("f"))][1:])
