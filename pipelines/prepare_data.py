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
CELLS_PER_CLASS = {"train": 32, "val": 12, "test": 20}  # few, since a CPU takes seconds to look at each
CROP_SIDE_PIXELS = 160  # the same for all, so that a cell's size can be seen


def gsm8k_truth(solution: str) -> str:
    _, marked, number = solution.rpartition("####")
    return number.strip().replace(",", "") if marked else ""


def math_truth(solution: str) -> str:
    braced = re.sub(r"\\boxed (\w+)", r"\\boxed{\1}", solution)  # LaTeX allows \boxed 2
    return "".join(box.text for box in last_boxes(braced)).strip()


class Publication(NamedTuple):
    name: str  # on Hugging Face; also each row's tag
    subset: str
    question_column: str
    solution_column: str
    truth: Callable[[str], str]
    instruction: str


PUBLICATIONS = {
    "gsm8k": Publication(
        "openai/gsm8k",
        "main",
        "question",
        "answer",
        gsm8k_truth,
        'Work through it step by step, and end with "#### " followed by the number.',
    ),
    "math": Publication(
        "DigitalLearningGmbH/MATH-lighteval",
        "default",
        "problem",
        "solution",
        math_truth,
        "Work through it step by step, and put the result in \\boxed{}.",
    ),
}


def convert(publication: Publication, rows: datasets.Dataset, split: str) -> datasets.Dataset:
    """Rows whose solution gives no final answer are left out."""
    return datasets.Dataset.from_list(
        [
            {
                "data_source": publication.name,
                "prompt": [
                    {"role": "user", "content": f"{row[publication.question_column]} {publication.instruction}"}
                ],
                "reward_model": {"style": "rule", "ground_truth": truth},
                "extra_info": {"split": split, "index": index},
            }
            for index, row in enumerate(rows)
            if (truth := publication.truth(row[publication.solution_column]))
        ]
    )


def text_splits(publication: Publication, source: str) -> dict[str, datasets.Dataset]:
    published = datasets.load_dataset(source, publication.subset)
    splits = {}
    for split in SPLITS:
        rows = published[split].select_columns([publication.question_column, publication.solution_column])
        splits[split] = convert(publication, rows, split)
        print(f"{split}: {len(rows) - len(splits[split])} with no answer left out", file=sys.stderr)
    return splits


def cell_rows(source: Path, split: str) -> list[dict[str, Any]]:
    """As many cells of each class, from the photos that the publishers list for this split."""
    centres: dict[str, list[tuple[str, int, int]]] = {name: [] for name in CELL_OPTIONS}
    for photo in (source / "ImageSets" / "Main" / f"{split}.txt").read_text().split():
        for cell in ElementTree.parse(source / "Annotations" / f"{photo}.xml").iter("object"):
            x1, y1, x2, y2 = (int(cell.findtext(f"bndbox/{edge}", "")) for edge in ("xmin", "ymin", "xmax", "ymax"))
            centres[cell.findtext("name", "")].append((photo, (x1 + x2) // 2, (y1 + y2) // 2))
    count = min(CELLS_PER_CLASS[split], *map(len, centres.values()))
    half = CROP_SIDE_PIXELS // 2
    if not count:
        raise ValueError(f"its {split} photos lack one of the classes {', '.join(CELL_OPTIONS)}")
    chance = random.Random(0)
    rows = []
    for letter, (name, places) in zip("ABC", centres.items(), strict=True):
        for photo, x, y in chance.sample(places, count):
            with Image.open(source / "JPEGImages" / f"{photo}.jpg") as image:
                image.crop((x - half, y - half, x + half, y + half)).save(crop := io.BytesIO(), "JPEG")
            question = {"problem": "<image>What is in the middle of the picture?\nChoices:", "image": crop.getvalue()}
            rows.append(
                {**question, "options": [*CELL_OPTIONS.values()], "answer": letter, "data_source": name, "photo": photo}
            )
    chance.shuffle(rows)
    return rows


def cell_splits(source: Path) -> dict[str, datasets.Dataset]:
    source = source / "BCCD" if (source / "BCCD").is_dir() else source  # a clone keeps them one folder down
    return {split: datasets.Dataset.from_list(cell_rows(source, split)) for split in CELLS_PER_CLASS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=[*PUBLICATIONS, "bccd"])
    parser.add_argument("copy", metavar="SOURCE", nargs="?", help="a downloaded copy of the data set's repository")
    parser.add_argument("folder", metavar="OUT", type=Path, help="where to write")
    parser.add_argument("--source", help="the same as SOURCE; without either, gsm8k and math come from Hugging Face")
    arguments = parser.parse_intermixed_args()
    name, source = arguments.name, arguments.copy or arguments.source
    if not source and name == "bccd":
        parser.error("bccd needs SOURCE: a clone of github.com/Shenggan/BCCD_Dataset")
    source = source or PUBLICATIONS[name].name
    datasets.disable_progress_bars()
    try:
        splits = cell_splits(Path(source)) if name == "bccd" else text_splits(PUBLICATIONS[name], source)
    except (OSError, ValueError, KeyError, ElementTree.ParseError) as error:
        parser.exit(2, f"cannot read {source} as {name}: {error}\n")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        rows.to_parquet(path := arguments.folder / f"{split}.parquet")
        print(f"{path}: {len(rows)} rows", file=sys.stderr)


if __name__ == "__main__":
    main()
