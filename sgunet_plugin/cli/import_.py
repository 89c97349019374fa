"""Turn a published dataset into nnU-Net's raw layout, split by patient."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

EXAMPLE = "import chaos-t2 CHAOS chaos_t2"
#: Each layout's module in `datasets.importers`, and what its `find` takes after the source.
LAYOUTS = {
    "chaos-ct": ["chaos", "CT"],
    "chaos-t1": ["chaos", "T1"],
    "chaos-t2": ["chaos", "T2"],
    "lits": ["lits"],
    "nih-pancreas": ["nih_pancreas"],
    "ircadb": ["ircadb"],
    "msd": ["msd"],
}
#: Each thread holds a whole case, which in LiTS can be most of a gigabyte.
DEFAULT_MOST_THREADS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("layout", choices=LAYOUTS, help="whose dataset it is; msd is the Decathlon")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="the folder of the unpacked download")
    parser.add_argument("dataset", type=Path, metavar="DATASET", help="the folder to create")
    parser.add_argument(
        "--test-cases",
        type=int,
        metavar="N",
        help="patients to hold out in imagesTs and labelsTs, or 0 for none (default: the paper's share)",
    )
    parser.add_argument("--whole-organ", action="store_true", help="count tumours as part of their organ")
    parser.add_argument(
        "--threads", type=int, metavar="N", help=f"cases at once (default: the cores, up to {DEFAULT_MOST_THREADS})"
    )


def run(options: argparse.Namespace) -> None:
    from sgunet_plugin.datasets.importers.write import write_dataset
    from sgunet_plugin.threads import checked_threads

    threads = min(checked_threads(options.threads), options.threads or DEFAULT_MOST_THREADS)
    module, *arguments = LAYOUTS[options.layout]
    found = import_module(f"sgunet_plugin.datasets.importers.{module}").find(options.source.absolute(), *arguments)
    summary, notes = write_dataset(found, options.dataset, options.test_cases, options.whole_organ, threads)
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    print(summary)
