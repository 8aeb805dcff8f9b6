"""The option of the commands that keep a map."""

import argparse

from spacecache.runtime.scene.limits import MAP_CELLS


def add_map_cells_argument(parser: argparse.ArgumentParser) -> None:
    about = f"the map's capacity (default: {MAP_CELLS})"
    parser.add_argument("--map-cells", type=int, default=MAP_CELLS, metavar="N", help=about)
