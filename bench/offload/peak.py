"""`python -m bench.offload.peak OPTIONS`: `switchglu bench`, and the most that it takes of the GPU.

The GPU must have no other user. For example: -m gpt-oss-120b --gpu-memory 12GiB -n 32 --ignore-eos
"""

import subprocess
import sys

QUERY = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def used_mib() -> int:
    return int(subprocess.check_output(QUERY))


def main() -> None:
    before = peak = used_mib()
    with subprocess.Popen([sys.executable, "-m", "switchglu", "bench", *sys.argv[1:]]) as bench:
        while bench.poll() is None:
            peak = max(peak, used_mib())
    print(f"Peak GPU memory: {(peak - before) / 1024:.2f} GiB")
    sys.exit(bench.returncode)


if __name__ == "__main__":
    main()
