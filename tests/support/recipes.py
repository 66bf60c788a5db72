"""Miniatures of the shipped configs' data, and an environment to run them in."""

import io
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.support.clips import encoded_clip
from tests.support.layouts import DETECTION_WEIGHTS, ORSTA_FEATURES
from tests.support.tiny import noise_image
from vlrl.demo.scenes import SIDE, draw_scene

CELL_COLOURS = {"RBC": (255, 0, 0), "WBC": (0, 255, 0), "Platelets": (0, 0, 255)}
ROOT = Path(__file__).parents[2]


def environment(home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Ray then looks for no cloud
    variables = {"HOME": str(home), "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    variables["VLLM_CACHE_ROOT"] = os.environ.get(
        "VLLM_CACHE_ROOT", str(Path.home() / ".cache" / "vllm")
    )  # starts faster
    return os.environ | variables | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_DIR": str(home)}


def orsta_scenes(path, tags, rows):
    """The quick start's scenes in Orsta's layout: its model answers some rightly, so rewards differ in a group."""
    chance = random.Random(path.name)
    written = []
    for kind, tag in tags.items():
        for _ in range(rows):
            scene = draw_scene(kind, chance)
            is_detection = kind == "detection"
            images = []
            truth = f"\\boxed{{{scene.truth}}}"
            if is_detection:
                scene.image.save(buffer := io.BytesIO(), "PNG")
                images = [{"bytes": buffer.getvalue(), "path": None}]
                (found,) = json.loads(scene.truth)
                found["bbox_2d"] = [edge * 1000 // SIDE for edge in found["bbox_2d"]]
                truth = f"<answer>\n{[found]}\n</answer>"
            weights = DETECTION_WEIGHTS if is_detection else dict.fromkeys(DETECTION_WEIGHTS)
            reward_model = {
                "answer": scene.truth,
                "ground_truth": truth,
                "accuracy_ratio": 1.0,
                "format_ratio": 0.1 * is_detection,
                "verifier": "detection" if is_detection else "mathverify",
                "verifier_parm": {"det_verifier_normalized": is_detection or None, "det_reward_ratio": weights},
            }
            written.append(
                {
                    "data_source": tag,
                    "images": images,
                    "prompt": [{"content": scene.question, "role": "user"}],
                    "ability": "cv_detection" if is_detection else "math",
                    "reward_model": reward_model,
                    "extra_info": {"id": None, "image_path": ""},
                }
            )
    datasets.Dataset.from_list(written, ORSTA_FEATURES).to_parquet(path)
    return path


def prepared_cells(folder):
    """Invented photos in BCCD's layout, two to a split, through pipelines/prepare_data.py."""
    source = folder / "BCCD_Dataset" / "BCCD"
    for name in ("ImageSets/Main", "Annotations", "JPEGImages"):
        (source / name).mkdir(parents=True)
    for split in ("train", "val", "test"):
        (source / "ImageSets/Main" / f"{split}.txt").write_text(f"{split}0\r\n{split}1\r\n")
        for photo in (f"{split}0", f"{split}1"):
            image = Image.new("RGB", (640, 480), "white")
            objects = ""
            for x, (name, colour) in zip((100, 300, 500), CELL_COLOURS.items(), strict=True):
                image.paste(colour, (x, 200, x + 40, 240))
                box = f"<xmin>{x}</xmin><ymin>200</ymin><xmax>{x + 40}</xmax><ymax>240</ymax>"
                objects += f"<object><name>{name}</name><bndbox>{box}</bndbox></object>"
            image.save(source / "JPEGImages" / f"{photo}.jpg")
            (source / "Annotations" / f"{photo}.xml").write_text(f"<annotation>{objects}</annotation>")
    command = [sys.executable, ROOT / "pipelines/prepare_data.py", "bccd", source.parent, folder / "cells"]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "cells"


def deepeyes_rows(folder):
    """verl's layout, in which `env_name` says whether a row has the tool."""
    system = {"role": "system", "content": '<tools>{"name": "image_zoom_in_tool"}</tools>'}
    noise_image(0, (200, 150)).save(photo := io.BytesIO(), "PNG")
    question = {"role": "user", "content": "<image>\nWhat colour?"}
    for tag, environment_name in (("vstar", "visual_toolbox_v2"), ("thinklite_eureka", "")):
        row = {
            "data_source": tag,
            "prompt": [system, question] if environment_name else [question],
            "images": [{"bytes": photo.getvalue(), "path": None}],
            "env_name": environment_name,
            "reward_model": {"ground_truth": "red", "style": "model"},
            "extra_info": {"answer": "red", "question": "What colour?"},
        }
        pq.write_table(pa.Table.from_pylist([row] * 4), folder / f"{tag}.parquet")
    return folder / "*.parquet"


def video_r1_rows(folder):
    """Video-R1's layout, with one row of each `problem_type`. The OCR row has an image, and the others a clip."""
    (folder / "kite.mp4").write_bytes(encoded_clip(20))
    noise_image(0, (90, 60)).save(folder / "sign.png")
    truths = {"multiple choice": "B", "numerical": "8", "OCR": "a red kite flies", "regression": "10"}
    truths["free-form"] = "A red kite flies."
    rows = [
        {
            "problem_id": number,
            "problem": "What is there?",
            "data_type": "image" if kind == "OCR" else "video",
            "problem_type": kind,
            "options": ["A. A bird", "B. A kite"] if kind == "multiple choice" else [],
            "solution": f"<answer>{truth}</answer>",
            "path": "./sign.png" if kind == "OCR" else "./kite.mp4",
            "data_source": "",
        }
        for number, (kind, truth) in enumerate(truths.items())
    ]
    (folder / "Video-R1-260k.json").write_text(json.dumps(rows))
    return folder / "Video-R1-260k.json"
