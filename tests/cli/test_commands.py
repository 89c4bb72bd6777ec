"""feedline check, inspect and profile."""

import json
import re
import shutil

import numpy as np
import pytest
import sentencepiece
from PIL import Image

from feedline.client import Loader
from harness import SUPPORT_DIRECTORY, run_feedline, take, to_comparable

PIPELINES = SUPPORT_DIRECTORY / "pipelines.py"
COMMAND_PIPELINES = SUPPORT_DIRECTORY / "command_pipelines.py"
slow = pytest.mark.slow


def run_json_command(*arguments, **options):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(
        run_feedline(*arguments, "--json", **options).stdout, parse_constant=reject_constant
    )


def test_check_reports_the_version_schema_and_rows_that_workers_serve(corpus, workers):
    args = {"directory": str(corpus)}
    report = run_json_command("check", PIPELINES, "text", "--args", json.dumps(args))["text"]
    with Loader("text", args=args, workers=workers, batch_size=2) as loader:
        assert report["version"] == loader.version
        inputs = next(loader)["inputs"]
    assert [row["inputs"]["first"] for row in report["rows"]] == inputs[:, :12].tolist()
    assert report["schema"]["targets"] == "int32[256]"
    assert any("tokenize" in line for line in report["plan"])


def test_check_rejects_modified_globals_like_serve():
    result = run_feedline("check", PIPELINES, "through_a_global", '--args={"factor": 2}', status=1)
    assert "global '_settings' of pipelines was changed" in result.stdout


@slow
def test_inspect_reports_the_line_and_text_of_each_segment(corpus, texts, workers, tmp_path):
    args = {"directory": str(corpus), "epochs": None}
    with Loader("text", args=args, workers=workers, batch_size=4) as loader:
        loader.skip(3)
        (tmp_path / "state.json").write_text(json.dumps(loader.get_state()))
        batch = take(loader, 5)[-1]
        report = run_json_command(
            *(
                "inspect",
                PIPELINES,
                "text",
                "--args",
                json.dumps(args),
                "--batch-size=4",
                "--step=7",
            ),
            *("--state", tmp_path / "state.json", "--characters=0", "--workers", workers[0]),
        )
        later_batches = take(loader, 3)
        loader.reset()
        assert list(map(to_comparable, later_batches)) == list(
            map(to_comparable, take(loader, 11)[8:])
        )

    model = sentencepiece.SentencePieceProcessor(model_file=str(corpus / "spiece.model"))
    assert [row["row"] for row in report["rows"]] == [0, 1, 2, 3]
    for row, inputs, segment_ids in zip(
        report["rows"], batch["inputs"], batch["inputs_segmentation"], strict=True
    ):
        assert [part["segment"] for part in row["parts"]] == list(range(1, segment_ids.max() + 1))
        for part in row["parts"]:
            tokens = inputs[segment_ids == part["segment"]].tolist()
            assert part["text"] == model.decode(tokens)
            shard, line = re.search(r"train-(\d)\S+, line (\d+)$", *part["records"]).groups()
            text = texts[int(shard) + 4 * (int(line) - 1)]
            records = [model.encode(variant, add_eos=True) for variant in (text, text.upper())]
            assert any(f" {str(tokens)[1:-1]}," in f" {str(record)[1:-1]}," for record in records)


@slow
def test_inspect_traces_rows_through_mix_bucket_and_zip():
    def list_record_indices(row):
        return list(map(int, re.findall(r"record (\d+)", *row["parts"][0]["records"])))

    rows = run_json_command("inspect", COMMAND_PIPELINES, "mixed", "--batch-size=8", "--step=70")[
        "rows"
    ]
    assert [list_record_indices(row) for row in rows] == [[row["fields"]["id"]] for row in rows]
    sources = [["slow", "fast"][row["fields"]["source_id"]] for row in rows]
    assert [row["source"] for row in rows] == sources and sources.count("slow") == 2

    rows = run_json_command("inspect", COMMAND_PIPELINES, "bucketed", "--step=5")["rows"]
    assert [list_record_indices(row) for row in rows] == [
        [row["fields"]["t"]["first"][0] - 1] for row in rows
    ]

    (row,) = run_json_command(
        "inspect", COMMAND_PIPELINES, "zipped", "--batch-size=8", "--step=2", "--row=3"
    )["rows"]
    assert list_record_indices(row) == [19, 19] and row["fields"] == {"a": 19, "b": 119}


@slow
def test_inspect_writes_a_contact_sheet(tmp_path):
    path = tmp_path / "sheet.png"
    run_feedline(
        "inspect", COMMAND_PIPELINES, "images", "--batch-size=4", "--step=2", "--sheet", path
    )
    with Image.open(path) as image:
        pixels = np.asarray(image)
    rows, columns = (np.array([1, 3]) * side // 4 for side in pixels.shape[:2])
    assert pixels[rows][:, columns, 0].tolist() == [[80, 90], [100, 110]]


@slow
@pytest.mark.parametrize("command", [["check"], ["inspect", "--batch-size=2"]])
def test_control_characters_are_escaped_and_user_output_stays_off_stdout(command):
    stdout = run_feedline(*command, COMMAND_PIPELINES, "control_characters").stdout
    assert stdout.replace("\n", "").isprintable() and "\nRow 9" not in stdout
    assert "\\x1b[2J" in stdout and "mapping" not in stdout
    assert run_json_command(*command, COMMAND_PIPELINES, "control_characters")


@slow
def test_check_reports_the_error_of_each_failing_pipeline(tmp_path):
    (path := tmp_path / "user_pipelines.py").write_text(
        "import os\nfrom feedline import pipeline as fp\n"
        "def good() -> fp.Pipeline: return fp.range(9).batch(3)\n"
        "def empty() -> fp.Pipeline: return fp.range(9).filter(lambda index: False)\n"
        "def impure() -> fp.Pipeline: return fp.range(9).map(lambda index: os.getpid())\n"
        "def no_data() -> fp.Pipeline: return fp.read_jsonl('nothing-*')\n"
    )
    report = run_json_command("check", path, status=1)
    assert report["good"]["ok"] and report["good"]["batch_shapes"] == [[3, None]]
    assert "no rows" in report["empty"]["error"]
    assert "not deterministic" in report["impure"]["error"]
    assert "nothing-*" in report["no_data"]["error"]


@slow
def test_profile_weights_each_source_by_its_share_and_filter_rate():
    report = run_json_command(
        "profile", COMMAND_PIPELINES, "mixed", "--batch-size=64", "--step-time=0.01", "--seconds=1"
    )
    assert report["bottleneck"] == "map(make_row_slowly)" and report["rows_per_step"] == 64
    # The filter keeps half, so 16 rows take 32 calls. 16 calls would be below this bound.
    assert report["operators"]["map(make_row_slowly)"] >= 0.6 * 32 * 0.002
    assert report["cores"] == pytest.approx(sum(report["operators"].values()) / 0.01)


@slow
def test_profile_estimates_the_bytes_that_a_loader_fetches(workers):
    args = {"count": 640, "row_bytes": 5000, "block_size": 32}
    command = (
        "profile",
        PIPELINES,
        "large",
        "--args",
        json.dumps(args),
        "--batch-size=64",
        "--seconds=0.2",
    )
    with Loader("large", args=args, workers=workers, batch_size=64) as loader:
        step_count = len(list(loader))
        expected = loader.stats().fetched_bytes / step_count
    assert run_json_command(*command)["bytes_per_step"] == pytest.approx(expected, rel=0.02)


INVALID_COMMANDS = [
    (["check", COMMAND_PIPELINES, "delyed"], 1, "There is no pipeline 'delyed'"),
    (["check", COMMAND_PIPELINES, "delayed", "--args", "seed=1"], 2, "not a JSON object"),
    (["profile", COMMAND_PIPELINES], 2, "one of delayed, mixed"),
    (["profile", COMMAND_PIPELINES, "delayed"], 2, "Give --batch-size"),
    (["profile", COMMAND_PIPELINES, "delayed", "--step-time=nan"], 2, "positive number of seconds"),
    (["profile", COMMAND_PIPELINES, "bucketed", "--batch-size=4"], 2, "makes its own batches"),
    (["inspect", COMMAND_PIPELINES, "bucketed", "--state", COMMAND_PIPELINES], 1, "is not JSON"),
    (
        ["inspect", COMMAND_PIPELINES, "zipped", "--batch-size=8", "--step=99"],
        2,
        "the stream has 7 steps",
    ),
    (["inspect", COMMAND_PIPELINES, "zipped", "--batch-size=8", "--row=8"], 2, "rows are 0 to 7"),
    (["inspect", COMMAND_PIPELINES, "bucketed", "--workers=nowhere"], 2, "'host:port'"),
    (["top", "nowhere"], 2, "'host:port'"),
]


@slow
@pytest.mark.parametrize(("arguments", "status", "message"), INVALID_COMMANDS)
def test_invalid_usage_prints_an_error_message(arguments, status, message):
    result = run_feedline(*arguments, status=status)
    assert message in result.stdout + result.stderr


@slow
def test_inspect_rejects_a_state_of_different_data(corpus, workers, tmp_path):
    with Loader("text", args={"directory": corpus}, workers=workers, batch_size=4) as loader:
        state = json.dumps(loader.get_state())
    subset_directory = tmp_path / "subset"
    shutil.copytree(corpus, subset_directory, ignore=shutil.ignore_patterns("train-0*"))
    command = (
        "inspect",
        PIPELINES,
        "text",
        "--args",
        json.dumps({"directory": str(subset_directory)}),
    )
    result = run_feedline(*command, "--batch-size=4", "--state=-", input=state, status=1)
    assert "has other files or records" in result.stderr
