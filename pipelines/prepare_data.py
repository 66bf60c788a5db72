"""Write a public data set as train.parquet and test.parquet.

gsm8k and math become rows that vlrl and verl both read. bccd becomes multiple-choice rows, each a crop around one cell;
it also gets val.parquet, for tuning, and no photo is in two of the files.

GSM8K: Cobbe et al., "Training Verifiers to Solve Math Word Problems" (OpenAI, 2021).
MATH: Hendrycks et al., "Measuring Mathematical Problem Solving With the MATH Dataset" (2021), as
DigitalLearningGmbH publishes it. The problems and solutions are their authors'; see each data set's card for its terms.
BCCD: github.com/Shenggan/BCCD_Dataset (MIT), shenggan's arrangement of photos and annotations by cosmicad and
akshaylamba.
"""

import argparse
import io
import random
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import datasets
from PIL import Image

from vlrl.grading.marks import last_boxes

SPLITS = ("train", "test")
# A small model does not know the medical names, so the options say what each kind of cell looks like.
CELL_OPTIONS = {"RBC": "a pink cell", "WBC": "a large purple cell", "Platelets": "a tiny purple dot"}
CELLS_PER_CLASS = {"train": 32, "val": 12, "test": 20}  # They are few, since a CPU takes seconds to look at each.
CROP_SIDE_PIXELS = 160  # All crops have the same size, so that a cell's size can be seen.


def gsm8k_truth(solution: str) -> str:
    _, marked, number = solution.rpartition("####")
    return number.strip().replace(",", "") if marked else ""


def math_truth(solution: str) -> str:
    braced = re.sub(r"\\boxed (\w+)", r"\\boxed{\1}", solution)  # LaTeX allows `\boxed 2`, without braces.
    return "".join(box.text for box in last_boxes(braced)).strip()


class Publication(NamedTuple):
    """A data set of problems with worked solutions."""

    name: str
    """Its name on Hugging Face, which is also each row's tag."""
    subset: str
    question_column: str
    solution_column: str
    truth: Callable[[str], str]
    """Takes a solution, and returns its final answer."""
    instruction: str
    """This follows each question."""


class Cell(NamedTuple):
    """Where the centre of a blood cell is, in the pixels of its photo."""

    photo: str
    x: int
    y: int


PUBLICATIONS = {
    "gsm8k": Publication(
        name="openai/gsm8k",
        subset="main",
        question_column="question",
        solution_column="answer",
        truth=gsm8k_truth,
        instruction='Work through it step by step, and end with "#### " followed by the number.',
    ),
    "math": Publication(
        name="DigitalLearningGmbH/MATH-lighteval",
        subset="default",
        question_column="problem",
        solution_column="solution",
        truth=math_truth,
        instruction="Work through it step by step, and put the result in \\boxed{}.",
    ),
}


def convert(publication: Publication, rows: datasets.Dataset, split: str) -> datasets.Dataset:
    """Give the rows verl's columns. Rows whose solution gives no final answer are left out."""
    converted = []
    for index, row in enumerate(rows):
        truth = publication.truth(row[publication.solution_column])
        if not truth:
            continue
        question = f"{row[publication.question_column]} {publication.instruction}"
        converted.append(
            {
                "data_source": publication.name,
                "prompt": [{"role": "user", "content": question}],
                "reward_model": {"style": "rule", "ground_truth": truth},
                "extra_info": {"split": split, "index": index},
            }
        )
    return datasets.Dataset.from_list(converted)


def text_splits(publication: Publication, source: str) -> dict[str, datasets.Dataset]:
    published = datasets.load_dataset(source, publication.subset)
    splits = {}
    for split in SPLITS:
        rows = published[split].select_columns([publication.question_column, publication.solution_column])
        splits[split] = convert(publication, rows, split)
        print(f"{split}: {len(rows) - len(splits[split])} with no answer left out", file=sys.stderr)
    return splits


def annotated_cells(source: Path, split: str) -> dict[str, list[Cell]]:
    """The cells of each class, in the photos that the publishers list for this split."""
    cells: dict[str, list[Cell]] = {name: [] for name in CELL_OPTIONS}
    photos = (source / "ImageSets" / "Main" / f"{split}.txt").read_text().split()
    for photo in photos:
        annotations = ElementTree.parse(source / "Annotations" / f"{photo}.xml")
        for annotation in annotations.iter("object"):
            box = {edge: int(annotation.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax")}
            x = (box["xmin"] + box["xmax"]) // 2
            y = (box["ymin"] + box["ymax"]) // 2
            class_name = annotation.findtext("name", "")
            cells[class_name].append(Cell(photo, x, y))
    return cells


def crop_around(cell: Cell, source: Path) -> bytes:
    half = CROP_SIDE_PIXELS // 2
    jpeg = io.BytesIO()
    with Image.open(source / "JPEGImages" / f"{cell.photo}.jpg") as image:
        crop = image.crop((cell.x - half, cell.y - half, cell.x + half, cell.y + half))
        crop.save(jpeg, "JPEG")
    return jpeg.getvalue()


def cell_rows(source: Path, split: str) -> list[dict[str, Any]]:
    """Make a shuffled list of questions, with equally many cells of each class."""
    cells_by_class = annotated_cells(source, split)
    rarest_count = min(len(cells) for cells in cells_by_class.values())
    if not rarest_count:
        raise ValueError(f"its {split} photos lack one of the classes {', '.join(CELL_OPTIONS)}")
    count = min(CELLS_PER_CLASS[split], rarest_count)
    chance = random.Random(0)
    rows = []
    for letter, class_name in zip("ABC", CELL_OPTIONS, strict=True):
        for cell in chance.sample(cells_by_class[class_name], count):
            rows.append(
                {
                    "problem": "<image>What is in the middle of the picture?\nChoices:",
                    "image": crop_around(cell, source),
                    "options": list(CELL_OPTIONS.values()),
                    "answer": letter,
                    "data_source": class_name,
                    "photo": cell.photo,
                }
            )
    chance.shuffle(rows)
    return rows


def cell_splits(source: Path) -> dict[str, datasets.Dataset]:
    if (source / "BCCD").is_dir():  # A clone keeps the data one folder down.
        source = source / "BCCD"
    return {split: datasets.Dataset.from_list(cell_rows(source, split)) for split in CELLS_PER_CLASS}


def read_splits(name: str, source: str) -> dict[str, datasets.Dataset]:
    if name == "bccd":
        return cell_splits(Path(source))
    return text_splits(PUBLICATIONS[name], source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=[*PUBLICATIONS, "bccd"])
    parser.add_argument("copy", metavar="SOURCE", nargs="?", help="a downloaded copy of the data set's repository")
    parser.add_argument("folder", metavar="OUT", type=Path, help="where to write")
    parser.add_argument("--source", help="the same as SOURCE; without either, gsm8k and math come from Hugging Face")
    arguments = parser.parse_intermixed_args()
    name = arguments.name
    source = arguments.copy or arguments.source
    if not source and name == "bccd":
        parser.error("bccd needs SOURCE: a clone of github.com/Shenggan/BCCD_Dataset")
    source = source or PUBLICATIONS[name].name
    datasets.disable_progress_bars()
    try:
        splits = read_splits(name, source)
    except (OSError, ValueError, KeyError, ElementTree.ParseError) as error:
        parser.exit(2, f"cannot read {source} as {name}: {error}\n")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        path = arguments.folder / f"{split}.parquet"
        rows.to_parquet(path)
        print(f"{path}: {len(rows)} rows", file=sys.stderr)


if __name__ == "__main__":
    main()
