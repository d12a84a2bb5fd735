"""Train the image networks: python -m training.networks DATA WORK [--scale 1] [--only NAME...]."""

import argparse
from pathlib import Path

import cv2
import torch

from training.networks import detector, expression, eye, face
from training.networks.sides import separate_sides
from training.networks.trainer import export_network, train_network
from training.simulation.library import Library

NETWORK_NAMES = "detector", "face", "eye", "expression"


def main() -> None:
    """Write each network to WORK, on a GPU if there is one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of steps")
    parser.add_argument("--only", nargs="+", choices=NETWORK_NAMES, default=NETWORK_NAMES)
    arguments = parser.parse_args()
    work_directory, scale = arguments.work_directory, arguments.scale
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
        torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    library = Library(arguments.data_directory, work_directory)
    for name in arguments.only:
        if (path := work_directory / f"{name}.onnx").exists():
            continue
        torch.manual_seed(0)
        if name == "detector":
            task = detector.create_task(library, scale)
        elif name == "face":
            network = detector.Detector()
            _, weights = torch.load(work_directory / "detector.pt", torch.get_default_device())
            network.load_state_dict(weights)
            task = face.create_task(library, detector.mine_hard_negatives(library, network, scale))
        else:
            task = (eye if name == "eye" else expression).create_task(library)
        train_network(task, library, path, scale)
        if name == "expression":
            separate_sides(task.network, library)
        export_network(task.network, task.render_samples(2), path)


main()
