"""Fine-tuning: speed, reads of the model and peak memory, beside PEFT and Soup.

link   SmolLM2-360M from S3 over 100 MB/s in 150 MB, beside PEFT with the model in RAM
disk   The same from the local disk, beside Soup and PEFT over accelerate's disk offload
large  Llama-70B's shape in 4 bits, with 4 and 8 layers, in 1 GB
"""

import argparse

from benchmarks import harness
from benchmarks.finetuning import large_model, small_model

CASES = ("link", "disk", "large")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", nargs="?", choices=CASES, help="all of them by default")
    parser.add_argument("--steps", type=int, default=2, help="of each run of SmolLM2")
    parser.add_argument("--rounds", type=int, default=2, help="of the sides that are compared")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to see that it all runs")
    given = parser.parse_args()
    if given.steps < 2 or given.rounds < 1:
        parser.error("It takes a round and two steps at least, since the first step is not timed.")

    harness.describe_machine()
    harness.WORK.mkdir(parents=True, exist_ok=True)
    for case in [given.case] if given.case else CASES:
        if case == "large":
            large_model.compare_depths(tiny=given.tiny)
        else:
            compare = small_model.from_link if case == "link" else small_model.from_disk
            compare(small_model.workload(given.steps, tiny=given.tiny), given.rounds)


if __name__ == "__main__":
    main()
