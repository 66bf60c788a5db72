"""Folders of labels and formatted spreadsheets, as their tools write them."""

import datetime
import json
import random

import openpyxl
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.data import encoded
from vlrl.config.sections.data import Source
from vlrl.data.read.formats import read_rows
from vlrl.data.read.sources import find_files
from vlrl.errors import UserError
from vlrl.rewards.coco import CocoBoxes
from vlrl.rewards.detection import Detection
from vlrl.rewards.orsta import OrstaMath
from vlrl.types import Sample

PHOTO = encoded(Image.new("RGB", (200, 100)))
CAT = {"bbox_2d": [20, 10, 60, 50], "label": "cat"}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def rows(path, role="train", **source):
    (file,) = find_files(Source(path=str(path), **source), role)
    return list(file.labels.rows(file.section))


def voc(name, difficult=0):
    box = "<bndbox><xmin>20</xmin><ymin>10.0</ymin><xmax>60</xmax><ymax>50</ymax></bndbox>"
    entry = f"<object><name>{name}</name><difficult>{difficult}</difficult>{box}</object>"
    return f"<annotation><filename>stale.jpg</filename>{entry}</annotation>"


def test_pascal_voc_follows_its_split_lists_and_names_the_classes_of_all(tmp_path):
    write(tmp_path, {"Annotations/a.xml": voc("cat"), "Annotations/b.xml": voc("dog", difficult=1)})
    write(tmp_path, {"JPEGImages/a.png": PHOTO, "ImageSets/Main/train.txt": "a\r\n", "ImageSets/Main/val.txt": "b"})
    (trained,) = rows(tmp_path)
    (held,) = rows(tmp_path, "eval")
    assert (trained["ground_truth"], trained["image"]) == ([CAT], str(tmp_path / "JPEGImages/a.png"))
    assert (held["ground_truth"], held["crowd_boxes"]) == ([], [CAT | {"label": "dog"}])
    assert "cat, dog" in trained["prompt"]
    assert len(rows(tmp_path / "Annotations/*.xml")) == 2


def test_yolo_gives_pixels_for_boxes_outlines_and_backgrounds(tmp_path):
    write(tmp_path, {"data.yaml": "train: ../train/images\nnames: [no, cat]"})
    write(tmp_path, {f"train/images/{name}.png": PHOTO for name in "abcd"})
    labels = {"a": "1 0.2 0.3 0.2 0.4\n", "b": "1 0.1 0.1 0.3 0.2 0.2 0.5", "d": "2 0.5 0.5 0.1 0.1"}
    write(tmp_path, {f"train/labels/{name}.txt": text for name, text in labels.items()})
    *good, bad = rows(tmp_path)
    assert [row["ground_truth"] for row in good] == [[CAT], [CAT], []]
    assert good[0]["categories"] == ["no", "cat"]
    assert "d.txt has the class 2" in str(bad)


def test_a_folder_for_each_class_gives_its_name_as_the_truth(tmp_path):
    write(tmp_path, dict.fromkeys(["train/cat/1.png", "train/dog/1.JPG", "Test/dog/2.png"], PHOTO))
    assert [row["ground_truth"] for row in rows(tmp_path)] == ["cat", "dog"]
    assert "cat, dog" in rows(tmp_path, "eval")[0]["prompt"]


def test_images_and_masks_are_not_taken_for_classes(tmp_path):
    write(tmp_path, dict.fromkeys(["images/1.png", "masks/1.png"], PHOTO))
    with pytest.raises(UserError, match="holds no data file"):
        rows(tmp_path)


def test_a_rotated_coco_box_is_turned_and_a_flag_may_be_text(tmp_path):
    box = {"image_id": 1, "category_id": 1, "bbox": [16, 46, 80, 20], "iscrowd": "0", "attributes": {"rotation": 90}}
    coco = {"images": [{"id": 1, "file_name": "a"}], "annotations": [box], "categories": [{"id": 1, "name": "cat"}]}
    write(tmp_path, {"a.json": json.dumps(coco)})
    assert next(read_rows(str(tmp_path / "a.json"), "a"))["ground_truth"][0]["bbox_2d"] == [46, 16, 66, 96]


@pytest.mark.parametrize("seed", range(5))
def test_crowds_count_in_average_precision_as_in_pycocotools(seed):
    chance = random.Random(seed)
    ours = CocoBoxes()
    annotations = []
    results = []
    for image in range(6):
        true = []
        crowds = []
        predicted = []
        for rank in range(5):
            label = chance.randrange(3)
            is_crowd = chance.random() < 0.4
            x = chance.randrange(50)
            y = chance.randrange(50)
            side = 60 if is_crowd else 20
            boxes_of_its_kind = crowds if is_crowd else true
            boxes_of_its_kind.append((str(label), (x, y, x + side, y + side)))
            common = {"image_id": image, "category_id": label}
            true_box = {"id": len(annotations) + 1, "bbox": [x, y, side, side], "area": side**2, "iscrowd": is_crowd}
            annotations.append(common | true_box)
            x += chance.randrange(9)
            predicted.append((str(label), (x, y, x + 20, y + 20)))
            results.append(common | {"bbox": [x, y, 20, 20], "score": 1 / (1 + rank)})
        ours.add(true, predicted, crowds)
    coco = COCO()
    ids = [{"id": number} for number in range(6)]
    coco.dataset = {"info": {}, "images": ids, "categories": ids[:3], "annotations": annotations}
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert ours.precision() == pytest.approx(evaluator.stats[:3])


def test_a_box_within_a_crowd_costs_no_reward():
    answer = json.dumps([{"bbox_2d": [110, 10, 130, 30], "label": "cat"}, CAT])
    sample = Sample(
        response=f"\n<answer>\n{answer}\n</answer>",
        ground_truth=[CAT],
        row={"crowd_boxes": [{"bbox_2d": [100, 0, 200, 100], "label": "cat"}]},
        original_sizes=((200, 100),),
        resized_sizes=((200, 100),),
    )
    assert Detection(truth_frame="pixels")(sample).value == pytest.approx(1)


@pytest.mark.parametrize(("format_ratio", "expected"), [(0.0, 1.0), (1.0, 0.75), (None, 1.05 / 1.1)])
def test_orstas_math_rows_are_weighted_as_they_ask(format_ratio, expected):
    row = {"reward_model": {"accuracy_ratio": 1.0, "format_ratio": format_ratio}}
    sample = Sample(response="<think>\nTwice 3.\n</think>\n\\boxed{6}", ground_truth="\\boxed{6}", row=row)
    assert OrstaMath()(sample).value == pytest.approx(expected)


def sheet_rows(tmp_path, value, style="General", change=lambda book: None):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.active.append(["Read it.", value])
    book.active["B2"].number_format = style
    change(book)
    book.save(tmp_path / "a.xlsx")
    return list(read_rows(str(tmp_path / "a.xlsx"), "a.xlsx"))


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [
        (12.5, r"0.0\%", "12.5%"),
        (-0.125, "0.0%;[Red]-0.0%", "-12.5%"),
        (7, '"ID-"000', "ID-007"),
        (123456, "000-0000", "012-3456"),
        (1234.5, '"$"#,##0.00_);("$"#,##0.00)', "1234.5"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
        (datetime.time(15, 45), "h:mm AM/PM", "3:45 PM"),
        (datetime.time(15, 45, 10), "h:mm", "15:45:10"),
        (datetime.date(2026, 3, 1), "mmm-yy", "Mar-26"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
    ],
)
def test_a_cell_gives_what_its_format_shows(tmp_path, value, style, text):
    assert sheet_rows(tmp_path, value, style)[0]["answer"] == text


def test_a_formula_with_no_saved_value_is_named(tmp_path):
    assert "cell B2 holds a formula" in str(sheet_rows(tmp_path, "=1+2")[0])


def test_a_second_sheet_with_no_header_is_named(tmp_path):
    with pytest.raises(UserError, match="sheets Sheet, More"):
        sheet_rows(tmp_path, 3, change=lambda book: book.create_sheet("More").append(["And this?", 4]))


def test_a_pasted_picture_is_named(tmp_path):
    write(tmp_path, {"a.png": PHOTO})
    picture = openpyxl.drawing.image.Image(tmp_path / "a.png")
    assert "pasted picture" in str(sheet_rows(tmp_path, 3, change=lambda book: book.active.add_image(picture, "C2"))[0])
