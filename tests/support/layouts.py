"""The five published layouts, each written with its publisher's tool, schema and file names. The rows are invented.

Each writer takes a folder, and returns the `data.train` entry and the `domains` mapping that train on it.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
from PIL import Image, ImageDraw

ROWS = 4
Layout = tuple[Any, dict[str, Any]]
TEXT = datasets.Value("string")
FLOAT = datasets.Value("float32")
DETECTION_WEIGHTS = {
    "iou_max_label_first": 1.0,
    "iou_max_iou_first": 0.0,
    "iou_completeness": 0.3,
    "map": 0.0,
    "map50": 0.0,
    "map75": 0.0,
}
ORSTA_FEATURES = datasets.Features(
    {
        "data_source": TEXT,
        "images": datasets.List(datasets.Image()),
        "prompt": datasets.List({"content": TEXT, "role": TEXT}),
        "ability": TEXT,
        "reward_model": {
            "answer": TEXT,
            "ground_truth": TEXT,
            "accuracy_ratio": FLOAT,
            "format_ratio": FLOAT,
            "verifier": TEXT,
            "verifier_parm": {
                "det_verifier_normalized": datasets.Value("bool"),
                "det_reward_ratio": dict.fromkeys(DETECTION_WEIGHTS, FLOAT),
            },
        },
        "extra_info": {"id": TEXT, "image_path": TEXT},
    }
)


def picture(squares: int, mode: str = "RGB", kind: str = "PNG") -> dict[str, Any]:
    image = Image.new(mode, (84, 56), "gray")
    for index in range(squares):
        ImageDraw.Draw(image).rectangle((4 + 16 * index, 20, 14 + 16 * index, 30), "red")
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return {"bytes": buffer.getvalue(), "path": None}


def _parquet(path: Path, rows: list[dict[str, Any]], features: datasets.Features | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_list(rows, features).to_parquet(path)


def orsta(folder: Path) -> Layout:
    def row(index: int, tag: str, text: str, answer: str, detection: bool) -> dict[str, Any]:
        reward_model = {
            "answer": answer,
            "ground_truth": f"\\boxed{{{answer}}}",
            "accuracy_ratio": 1.0,
            "format_ratio": 0.0,
            "verifier": "mathverify",
            "verifier_parm": {"det_verifier_normalized": None, "det_reward_ratio": dict.fromkeys(DETECTION_WEIGHTS)},
        }
        if detection:
            reward_model |= {
                "ground_truth": f"<answer>\n{answer}\n</answer>",
                "format_ratio": 0.1,
                "verifier": "detection",
                "verifier_parm": {"det_verifier_normalized": True, "det_reward_ratio": DETECTION_WEIGHTS},
            }
        return {
            "data_source": tag,
            "images": [picture(index + 1, kind="JPEG")],
            "prompt": [{"content": text, "role": "user"}],
            "ability": "cv_detection" if detection else "math",
            "reward_model": reward_model,
            "extra_info": {"id": None, "image_path": f"images/{index}.jpg"},
        }

    ask = "<image>\nFind these classes:\n- square\n\nAnswer like:\n<answer>\n[{'bbox_2d': [x1,y1,x2,y2]}]\n</answer>"
    boxes = "[{'bbox_2d': [47, 357, 166, 535], 'label': 'Square'}]"
    detection = [row(index, "v3det_train", ask, boxes, True) for index in range(ROWS)]
    math = [row(n, "mm_math", f"<image>M bisects PQ and PM = {n}. Find PQ.", str(2 * n), False) for n in range(ROWS)]
    _parquet(folder / "train" / f"train_detection_v3det_{ROWS}.parquet", detection, ORSTA_FEATURES)
    _parquet(folder / "train" / f"train_math_mmmath_{ROWS}.parquet", math, ORSTA_FEATURES)
    return str(folder / "train" / "*.parquet"), {
        "math": {"tags": ["mm_math"], "rewards": [{"type": "math"}]},
        "detection": {"tags": ["v3det_train"], "rewards": [{"type": "detection"}]},
    }


def clevr(folder: Path) -> Layout:
    features = datasets.Features({"image": datasets.Image(), "problem": TEXT, "solution": TEXT})
    rows = [
        {"image": picture(n, "RGBA"), "problem": "How many objects can you see?", "solution": f"<answer> {n} </answer>"}
        for n in range(1, ROWS + 1)
    ]
    for shard in range(2):
        _parquet(folder / "data" / f"train-0000{shard}-of-00002.parquet", rows[shard::2], features)
    return str(folder), {"counting": {"rewards": [{"type": "accuracy"}, {"type": "format"}]}}


def geometry3k(folder: Path) -> Layout:
    features = datasets.Features({"images": datasets.List(datasets.Image()), "problem": TEXT, "answer": TEXT})
    for split, count in (("train", ROWS), ("validation", 2), ("test", 3)):
        rows = [
            {"images": [picture(n)], "problem": "<image>Find the radius.", "answer": f"{n + 2} \\sqrt {{ 2 }}"}
            for n in range(count)
        ]
        _parquet(folder / "data" / f"{split}-00000-of-00001.parquet", rows, features)
    return str(folder), {"geometry": {"rewards": [{"type": "math"}]}}


def gsm8k(folder: Path) -> Layout:
    rows = []
    for index in range(ROWS):
        question = f"{index + 4} crates hold 300 pears each. How many pears?"
        total = 300 * (index + 4)
        rows.append(
            {
                "data_source": "openai/gsm8k",
                "prompt": [{"role": "user", "content": f'{question} Give the answer after "####".'}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": str(total)},
                "extra_info": {"split": "train", "index": index, "answer": f"#### {total:,}", "question": question},
            }
        )
    _parquet(folder / "train.parquet", rows)
    return str(folder / "train.parquet"), {"gsm8k": {"tags": ["openai/gsm8k"], "rewards": [{"type": "gsm8k"}]}}


def math_lighteval(folder: Path) -> Layout:
    tag = "DigitalLearningGmbH/MATH-lighteval"
    rows = [
        {
            "level": "Level 1",
            "type": "Algebra",
            "data_source": tag,
            "prompt": [{"role": "user", "content": f"Solve ${index + 4}x=1$. Put the answer in \\boxed{{}}."}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": f"\\frac{{1}}{{{index + 4}}}"},
            "extra_info": {"split": "train", "index": index},
        }
        for index in range(ROWS)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_list(rows).to_json(folder / "train.json")  # It writes JSON Lines, despite the name.
    return str(folder / "train.json"), {"math": {"tags": [tag], "rewards": [{"type": "math", "require_boxed": True}]}}


LAYOUTS: dict[str, Callable[[Path], Layout]] = {
    writer.__name__: writer for writer in (orsta, clevr, geometry3k, gsm8k, math_lighteval)
}
