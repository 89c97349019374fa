"""Segment a cohort on a Dask cluster whose workers have sgunet installed and see both folders."""

import argparse
import sys
from pathlib import Path

from dask.distributed import Client

from sgunet_plugin.cohort.run import segment_cohort


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--scheduler", help="its address; default: a cluster on this machine")
    parser.add_argument("--shards", type=int, help="default: one for each of the cluster's threads")
    options = parser.parse_args()
    arguments = options.scans.absolute(), options.output.absolute(), options.model
    with Client(options.scheduler) if options.scheduler else Client(dashboard_address=None) as client:
        count = options.shards or sum(client.nthreads().values())
        shards = [
            client.submit(segment_cohort, *arguments, shard=f"{index}/{count}", threads=1, pure=False)
            for index in range(count)
        ]
        summaries = client.gather(shards)
    failures = [failure for summary in summaries for failure in summary.failures]
    print(f"{sum(summary.segmented for summary in summaries)} segmented, {len(failures)} failed")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
