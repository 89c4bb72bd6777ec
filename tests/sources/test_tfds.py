"""Compares read_tfds with the reader of TFDS, on a data set that TFDS wrote."""

import json
import shutil

import numpy as np
import pytest

from feedline import pipeline as fp
from harness import to_python

pytestmark = pytest.mark.slow


def make_example(index):
    return {
        "text": f"é{index}",
        "label": index % 3,
        "image": np.full((5, 6, 3), index, np.uint8),
        "score": index / 4,
        "flag": index % 2 == 0,
        "ids": np.arange(index, dtype=np.int32),
        "grid": np.full((2, 3), index, np.uint8),
        "wide": np.ones((2, index), np.float32),
        "packed": np.full((index, 2), index, np.int16),
        "raw": np.full(3, index, np.float64),
        "objects": [
            {"name": f"o{item}", "box": np.full(4, item / 64, np.float32)}
            for item in range(index % 3)
        ],
        "pair": {"de": "ja", "en": "yes"},
        "sound": np.arange(index, dtype=np.int64),
        "glosses": {"de": ["ja", "doch"], "en": "yes"},
        "huge": np.uint64(2**63 + index),
    }


@pytest.fixture(scope="module")
def tfds(tf):
    import tensorflow_datasets

    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets


def prepare_dataset(tfds, directory, features, examples, **options):
    class Things(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.10.0")
        BUILDER_CONFIGS = (tfds.core.BuilderConfig(name="small"),)

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": enumerate(examples), "test": enumerate(examples[:4])}

        def _generate_examples(self):
            raise NotImplementedError

    # TFDS rejects a second class of the same name, and looks for files beside one that it knows.
    tfds.core.registered._DATASET_REGISTRY.pop("things", None)
    builder = Things(data_dir=directory, **options)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
    )
    return builder


@pytest.fixture(scope="module")
def builder(tfds, tmp_path_factory):
    feature_types = tfds.features
    features = {
        "text": feature_types.Text(),
        "label": feature_types.ClassLabel(num_classes=3),
        "image": feature_types.Image(),
        "score": np.float32,
        "flag": feature_types.Scalar(np.bool_),
        "ids": feature_types.Sequence(np.int32),
        "grid": feature_types.Tensor(shape=(2, 3), dtype=np.uint8),
        "wide": feature_types.Tensor(shape=(2, None), dtype=np.float32),
        "packed": feature_types.Tensor(shape=(None, 2), dtype=np.int16, encoding="zlib"),
        "raw": feature_types.Tensor(shape=(3,), dtype=np.float64, encoding="bytes"),
        "objects": feature_types.Sequence({"name": np.str_, "box": feature_types.BBoxFeature()}),
        "pair": feature_types.Translation(["de", "en"]),
        "sound": feature_types.Audio(),
        "glosses": feature_types.TranslationVariableLanguages(["de", "en"]),
        "huge": np.uint64,
    }
    return prepare_dataset(
        tfds, tmp_path_factory.mktemp("tfds"), features, list(map(make_example, range(30)))
    )


def read_dataset(builder, name="things", split="train"):
    return fp.read_tfds(name, split, data_dir=builder.data_dir_root, block_bytes=2000)


def test_rows_equal_those_of_tfds(tfds, builder):
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    expected = list(builder.as_dataset("train", read_config=in_order).as_numpy_iterator())
    actual = list(read_dataset(builder).decode_image("image"))
    assert to_python(actual) == to_python(expected)
    for name in ("score", "ids", "grid", "wide", "packed", "raw", "flag", "label"):
        assert np.asarray(actual[1][name]).dtype == expected[1][name].dtype


def test_name_selects_config_version_and_splits(tfds, builder, tmp_path):
    for name in ("things/small", "things/small:1.10.0", "things:1.*.*"):
        assert len(list(read_dataset(builder, name, "train+test").select("label"))) == 34
    all_splits = builder.as_dataset("all", read_config=tfds.ReadConfig(interleave_cycle_length=1))
    texts = [row["text"] for row in read_dataset(builder, split="all").select("text")]
    assert texts == [row["text"] for row in all_splits.as_numpy_iterator()]
    with pytest.raises(fp.PipelineError, match=r"no split 'train\[:5\]', only \['test', 'train'\]"):
        list(read_dataset(builder, split="train[:5]"))
    with pytest.raises(fp.PipelineError, match=r"things/small/2\.0\.0/dataset_info\.json"):
        list(read_dataset(builder, "things:2.0.0"))
    shutil.copytree(builder.data_dir, directory := tmp_path / "things" / "1.10.0")
    (tmp_path / "things" / "1.9.0").mkdir()
    (tmp_path / "things" / "1.9.0" / "dataset_info.json").write_text("{}")
    assert len(list(fp.read_tfds("things", "test", data_dir=tmp_path))) == 4
    with pytest.raises(fp.PipelineError, match="is not as TFDS writes it"):
        list(fp.read_tfds("things:1.9.0", "test", data_dir=tmp_path))
    (shard := directory / "things-train.tfrecord-00001-of-00003").write_bytes(b"")
    with pytest.raises(fp.PipelineError, match=r"00001-of-00003 is empty.* 10 records"):
        list(fp.read_tfds("things", "train", data_dir=tmp_path))
    shard.unlink()
    with pytest.raises(fp.PipelineError, match="00001-of-00003"):
        list(fp.read_tfds("things", "train", data_dir=tmp_path))


def test_the_features_file_of_older_releases_is_read_and_checked(tfds, builder, tmp_path):
    def make_feature_spec(data_type, **content):
        return {"type": f"tensorflow_datasets.core.features.{data_type}", "content": content}

    def read_with_grid_shape(shape):
        spec = make_feature_spec(
            "features_dict.FeaturesDict",
            text=make_feature_spec("text_feature.Text"),
            glosses=make_feature_spec(
                "translation_feature.TranslationVariableLanguages", languages=["de"]
            ),
            grid=make_feature_spec("tensor_feature.Tensor", shape=shape, dtype="uint8"),
        )
        (directory / "features.json").write_text(json.dumps(spec))
        assert tfds.features.FeatureConnector.from_json(spec)["grid"].shape == tuple(shape)
        return to_python(list(fp.read_tfds("things", "train", data_dir=tmp_path)))

    shutil.copytree(builder.data_dir, directory := tmp_path / "things" / "1.0.0")
    assert read_with_grid_shape([None, 3]) == to_python(
        list(read_dataset(builder).select("text", "glosses", "grid"))
    )
    with pytest.raises(fp.PipelineError, match=r"00000-of-00003.*6 values for the shape \(4,\)"):
        read_with_grid_shape([4])


def test_array_record_files_are_read_too(tfds, tmp_path):
    rows = [{"text": f"é{index}".encode(), "ids": list(range(index))} for index in range(9)]
    features = {"text": tfds.features.Text(), "ids": tfds.features.Sequence(np.int64)}
    actual = read_dataset(
        prepare_dataset(tfds, tmp_path, features, rows, file_format="array_record")
    )
    assert sorted(to_python(list(actual)), key=lambda row: row["text"]) == rows


def test_unsupported_feature_is_rejected_only_if_used(tfds, tmp_path):
    features = {"n": np.int64, "lists": tfds.features.Sequence(tfds.features.Sequence(np.int64))}
    builder = prepare_dataset(
        tfds, tmp_path, features, [{"n": index, "lists": [[index], []]} for index in range(9)]
    )
    with pytest.raises(fp.PipelineError, match=r"'lists', which is a sequence of sequences"):
        list(read_dataset(builder))
    assert sorted(row["n"] for row in read_dataset(builder).select("n")) == list(range(9))
