"""`python -m bench.peers`: the command line."""

import argparse
from pathlib import Path

from switchglu import _core
from switchglu.cli.options import choose_device, parse_counts
from switchglu.cli.shapes import DEFAULT_SHAPE, SHAPES

from ..report import save
from . import rehearsal, render
from .arms import PEERS
from .compare import compare
from .workload import SCHEMES, Workload

_USUAL_TOKENS = {"cuda": "1,4,16,64,256,1024,4096", "cpu": "1,16,512"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.peers",
        description="Time switchglu, the floor and other libraries on one layer with cold weights.",
    )
    add = parser.add_argument
    # The peers' arms have no GeGLU.
    shapes = [name for name, shape in SHAPES.items() if shape.activation != "geglu"]
    add("--shape", choices=shapes, default=DEFAULT_SHAPE)
    add("--tokens", help="counts, separated by commas")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of x")
    add("--bits", type=int, choices=[4, 8], default=4, help="of affine weights")
    add("--scheme", choices=SCHEMES, default="mlx", help="of the checkpoint that switchglu loads")
    add("--group-size", type=int, choices=[32, 64, 128], help="64 for mlx, and otherwise 128")
    add("--act-bits", type=int, choices=[8], help="let switchglu and the peers quantize x")
    add("--skewed", action="store_true", help="send every token to the same experts")
    add("--peers", help=f"some of {','.join(PEERS)}, or none; all that suit the run by default")
    add("--device", choices=["cpu", "cuda"], help="the GPU if there is one")
    add("--seconds", type=float, default=1, help="of timed work at each token count")
    add("--out", type=Path, default=Path("build/peers"), help="for the JSON, table and chart")
    add("--timeout", type=float, default=900, help="seconds that a peer's rehearsal may take")
    rehearsing = parser.add_mutually_exclusive_group().add_argument
    rehearsing("--warm", action="store_true", help="only rehearse, which fills the peers' caches")
    rehearsing("--no-rehearsal", action="store_true", help="trust the peers not to crash or hang")

    arguments = parser.parse_args()
    arguments.device = choose_device(arguments.device)
    is_affine = SHAPES[arguments.shape].mode == "affine"
    if arguments.bits != 4 and not is_affine:
        parser.error(f"--bits is {arguments.bits}, but {arguments.shape} has no affine weights")
    if arguments.scheme != "mlx" and (arguments.bits != 4 or not is_affine):
        parser.error(f"--scheme is {arguments.scheme}, which takes neither --bits nor mxfp4 shapes")
    try:
        tokens = arguments.tokens or _USUAL_TOKENS[arguments.device]
        arguments.tokens = sorted(set(parse_counts("--tokens", tokens, _core.MAX_BENCH_TOKENS)))
    except ValueError as error:
        parser.error(str(error))
    if arguments.peers is None:
        return arguments
    names = [] if arguments.peers == "none" else arguments.peers.split(",")
    if not set(names) <= set(PEERS):
        parser.error(f"--peers is {arguments.peers!r}: expected some of {','.join(PEERS)}, or none")
    arguments.peers = [name for name in PEERS if name in names]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    workload = Workload(
        name=arguments.shape,
        shape=SHAPES[arguments.shape],
        tokens=arguments.tokens,
        skewed=arguments.skewed,
        device=arguments.device,
        dtype=arguments.dtype,
        bits=arguments.bits,
        scheme=arguments.scheme,
        group_size=arguments.group_size or (64 if arguments.scheme == "mlx" else 128),
        act_bits=arguments.act_bits,
    )
    if arguments.peers is None:
        arguments.peers = [name for name, peer in PEERS.items() if peer.suits(workload)]
    skipped = {}
    if not arguments.no_rehearsal:
        skipped = rehearsal.rehearse(arguments.peers, workload, arguments.timeout)
    if arguments.warm:
        return

    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / f"{workload.name}{'-skewed' if workload.skewed else ''}.json"
    for partial in compare(workload, arguments.peers, skipped, arguments.seconds):
        save(partial, path)
    render.render(path)


if __name__ == "__main__":
    main()
