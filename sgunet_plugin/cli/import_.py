"""Turn your own masks, or a published dataset, into nnU-Net's raw layout, split by patient."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from sgunet_plugin.cli.measure import parse_names
from sgunet_plugin.errors import InputError
from sgunet_plugin.files import check_new_folder

EXAMPLE = "import folder my_cases my_dataset"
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
    parser.add_argument("layout", choices=["folder", *LAYOUTS], help="folder for your own; msd is the Decathlon")
    parser.add_argument("source", type=Path, metavar="SOURCE", help="your images/ and masks/, or the download")
    parser.add_argument("dataset", type=Path, metavar="DATASET", help="the folder to create")
    parser.add_argument(
        "--test-cases",
        type=int,
        metavar="N",
        help="patients to hold out in imagesTs and labelsTs, or 0 for none (default: the paper's share, or none)",
    )
    parser.add_argument("--labels", metavar="1:liver,…", help="names for label maps that have none; or ct or mr")
    parser.add_argument("--organs", metavar="liver,…", help="import only these of your masks' structures")
    parser.add_argument("--whole-organ", action="store_true", help="count tumours as part of their organ")
    parser.add_argument(
        "--threads", type=int, metavar="N", help=f"cases at once (default: the cores, up to {DEFAULT_MOST_THREADS})"
    )


def run(options: argparse.Namespace) -> None:
    from sgunet_plugin.datasets.importers.write import write_dataset
    from sgunet_plugin.threads import checked_threads

    threads = min(checked_threads(options.threads), options.threads or DEFAULT_MOST_THREADS)
    check_new_folder(options.dataset)
    if options.layout == "folder":
        from sgunet_plugin.cohort.as_dataset import find

        names, organs = parse_names(options.labels) if options.labels else {}, (options.organs or "").split(",")
        found = find(options.source.absolute(), names, filter(str.strip, organs), threads)
    elif options.labels or options.organs:
        raise InputError(f"--labels and --organs are for your own folder; leave them out for {options.layout}")
    else:
        module, *arguments = LAYOUTS[options.layout]
        found = import_module(f"sgunet_plugin.datasets.importers.{module}").find(options.source.absolute(), *arguments)
    summary, notes = write_dataset(found, options.dataset, options.test_cases, options.whole_organ, threads)
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    print(summary)
