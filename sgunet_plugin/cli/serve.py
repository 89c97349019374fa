"""Be a DICOM node: receive studies, and send their organs and measurements to an archive."""

import argparse
import os
import re
import signal
from pathlib import Path

from sgunet_plugin.errors import InputError
from sgunet_plugin.reports.formats import USUAL_RESULTS, parse_results

EXAMPLE = "serve --spool spool/ --send-to ORTHANC@127.0.0.1:4242"
MAX_SECONDS = 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--spool", required=True, type=Path, metavar="FOLDER", help="where images wait for their results' delivery")
    add("--send-to", required=True, metavar="AET@HOST:PORT", help="the archive that gets the results")
    add("--host", default="127.0.0.1", help="the address to listen on; any but loopback needs --allow")
    add("--port", type=int, default=11112, help="default: %(default)s")
    add("--title", default="SGUNET", metavar="AET", help="the node's own title; default: %(default)s")
    add("--allow", action="append", default=[], metavar="AET@HOST", help="a sender to accept; repeat it for each")
    add("--quiet-time", type=float, default=10, metavar="SECONDS", help="a study is complete after this; default: 10")
    add("--keep", type=float, default=0, metavar="SECONDS", help="keep delivered images, for late ones to join")
    add("--spool-limit", type=float, default=20, metavar="GB", help="default: %(default)s")
    add("--results", default=USUAL_RESULTS, help="some of seg, sr, sc and rtstruct; default: %(default)s")
    add("--series", metavar="all|PHASE", help="all, unenhanced, arterial, portal or delayed; default: the best")
    add("--model", help="ct, mr, or a model.onnx or its folder; default: by Modality")
    add("--threads", type=int, help="default: the cores that this process may use, up to 8")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs onnxruntime-gpu")
    add("--tls", nargs=3, type=Path, default=[], metavar=("CERT", "KEY", "CA"), help="PEM files, for TLS both ways")


def run(options: argparse.Namespace) -> None:
    from sgunet_plugin.pacs.node import Node
    from sgunet_plugin.pacs.peers import TITLE, Peer, parse_peer
    from sgunet_plugin.pacs.spool import Spool
    from sgunet_plugin.pacs.task import Settings

    limits = {
        "port": (0, 65535),
        "quiet_time": (0.1, MAX_SECONDS),
        "keep": (0, MAX_SECONDS),
        "spool_limit": (1e-6, 1e6),
    }
    for name, (low, high) in limits.items():
        if not low <= getattr(options, name) <= high:
            raise InputError(f"--{name.replace('_', '-')} must be from {low:g} to {high:,.0f}")
    if not re.fullmatch(TITLE, options.title):
        raise InputError("--title must be 1 to 16 ASCII characters, with no backslash")
    own, archive = Peer(options.title, options.host, options.port), parse_peer(options.send_to, "--send-to", True)
    allowed = [parse_peer(text, "--allow", False) for text in options.allow]
    settings = Settings(options.model, options.series, parse_results(options.results), options.threads, options.device)
    spool = Spool(options.spool, round(options.spool_limit * 1e9))
    # No way of stopping loses an image, and an orderly exit would wait for every sender to finish.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    Node(own, archive, allowed, options.tls, spool, settings, options.quiet_time, options.keep).serve()
