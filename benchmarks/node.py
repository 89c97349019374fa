"""The PACS node's delay, its memory over many studies, and whether it loses anything to several senders. Linux only.

python benchmarks/node.py [delay] [memory] [senders] [--scan SCAN.nii.gz] [--model ct] [--studies 200]
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from harness import make_ct

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from dicom_files import make_slices
from node_setups import Archive, Node, running_node, send

QUIET_SECONDS, SHORT_QUIET_SECONDS = 10, 2
SMALL = phantom_grid((12, 30, 36), (13, 8, 8.8))
RUNS, SENDERS, BATCH, RESULTS = 3, 4, 20, 3


def delay(node: Node, archive: Archive, options: argparse.Namespace) -> None:
    """From the end of the quiet time until the archive has the last result, for 512×512×220."""
    scan, seconds, work = make_ct(options.scan), [], []
    for _ in range(RUNS):
        images = list(make_slices(scan))
        assert set(send(node, images)) == {0}
        quiet_ends, before = time.monotonic() + QUIET_SECONDS, cpu_seconds(node.process.pid)
        node.wait_until_done()
        assert len(archive.of(images[0])) == RESULTS, node.log
        seconds.append(archive.times[-1] - quiet_ends)
        work.append(cpu_seconds(node.process.pid) - before)
    print(f"delay: {', '.join(f'{run:.2f}' for run in seconds)} s after the quiet time; median {median(seconds):.2f} s")
    print(f"work: {', '.join(f'{run:.1f}' for run in work)} CPU seconds after the last image")


def memory(node: Node, archive: Archive, options: argparse.Namespace) -> None:
    scan = make_ct(options.scan) if options.scan else make_phantom(5, SMALL)[0]
    for count in range(1, options.studies + 1):
        assert set(send(node, list(make_slices(scan)))) == {0}
        if count % BATCH == 0:
            node.wait_until_done(1200)
            assert len(archive.received) == RESULTS * BATCH, node.log
            archive.received.clear()
            print(f"memory: {resident_mb(node.process.pid):.0f} MB after {count} studies", flush=True)


def senders(node: Node, archive: Archive, options: argparse.Namespace) -> None:
    """Each study's images are dealt out among the senders, so that they also meet within a series."""
    scan = make_ct(options.scan) if options.scan else make_phantom(5)[0]
    studies = [list(make_slices(scan)) for _ in range(2 * SENDERS)]
    images = [image for together in zip(*studies, strict=True) for image in together]
    shares = [[image for image in images if image.InstanceNumber % SENDERS == sender] for sender in range(SENDERS)]
    with ThreadPoolExecutor(SENDERS) as pool:
        acknowledged = sum(statuses.count(0) for statuses in pool.map(send, [node] * SENDERS, shares))
    node.wait_until_done(1200)
    segs = [result for result in archive.received if result.Modality == "SEG"]
    used = {item.ReferencedSOPInstanceUID for seg in segs for item in seg.SourceImageSequence}
    lost = len({image.SOPInstanceUID for image in images} - used)
    print(
        f"senders: {SENDERS} sent {len(images)} images of {len(studies)} studies; {acknowledged} acknowledged, "
        f"{lost} in no SEG, {len(archive.received)} results of {RESULTS * len(studies)}"
    )


def processes(pid: int) -> list[Path]:
    """Its folder in /proc, and its children's."""
    own = Path(f"/proc/{pid}")
    children = (child for file in own.glob("task/*/children") for child in file.read_text().split())
    return [own, *(Path(f"/proc/{child}") for child in children)]


def resident_mb(pid: int) -> float:
    pages = sum(int((process / "statm").read_text().split()[1]) for process in processes(pid))
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_seconds(pid: int) -> float:
    ticks = (int(field) for process in processes(pid) for field in (process / "stat").read_text().split()[13:15])
    return sum(ticks) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    figures = {figure.__name__: figure for figure in (delay, memory, senders)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", nargs="*", help=f"some of {', '.join(figures)}; default: all")
    parser.add_argument("--scan", type=Path, help="a CT to resample to 220 slices; without it, phantoms are made")
    parser.add_argument("--model", default="ct")
    parser.add_argument("--studies", type=int, default=200, help="for memory")
    options = parser.parse_args()
    for name in options.figures or figures:
        settings = "--model", options.model, "--quiet-time", QUIET_SECONDS if name == "delay" else SHORT_QUIET_SECONDS
        with (
            tempfile.TemporaryDirectory() as folder,
            Archive() as archive,
            running_node(Path(folder), archive.address, *settings) as node,
        ):
            figures[name](node, archive, options)


if __name__ == "__main__":
    main()
