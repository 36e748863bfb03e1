"""`switchglu serve`."""

import ipaddress
import math
import os
import socket
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from .. import _core
from .._hub import find_model
from . import models, options, terminal


def serve(
    model: models.ModelOption,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(help="What clients must send.", show_default="SWITCHGLU_API_KEY, else none"),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="A web origin whose pages may use it, or *. It may be repeated."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(help="A further name that requests may address, or *. It may be repeated."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="The model's id in answers.", show_default="the hub's id, or the folder's name"
        ),
    ] = None,
    max_sequences: Annotated[
        int, typer.Option(min=1, max=_core.MAX_SEQUENCES, help="Requests that run at once.")
    ] = 32,
    max_queue: Annotated[int, typer.Option(min=0, help="Further requests that may wait.")] = 128,
    client_timeout: Annotated[
        float,
        typer.Option(min=0.1, max=3600, help="Seconds for which an upload or a stream may stall."),
    ] = 30,
    cache_tokens: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=options.MAX_TOKENS,
            help="The KV cache's size.",
            show_default="a context for each sequence, within a share of the free memory",
        ),
    ] = None,
    prefix_cache: Annotated[
        bool, typer.Option(help="Reuse what earlier requests have left in the cache.")
    ] = True,
    snapshots: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=4 * _core.MAX_SEQUENCES,
            help="Prefixes that keep a recurrent state or a sliding window.",
            show_default="two for each sequence and six more, within an eighth of the free memory",
        ),
    ] = None,
    speculate: models.SpeculateOption = 0,
    device: options.DeviceOption = None,
    gpu_memory: options.GpuMemoryOption = None,
    threads: options.ThreadsOption = None,
    dtype: models.DTypeOption = None,
    bits: models.BitsOption = None,
    group_size: models.GroupSizeOption = None,
    mode: models.ModeOption = None,
    batch_invariant: models.BatchInvariantOption = False,
    act_bits: models.ActBitsOption = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs, until Ctrl-C or SIGTERM."""
    # The other commands start without these modules' libraries.
    from ..server import Access, Settings, read_host, read_origin, run
    from ..text import Prompter
    from ..text.guide import Guides

    # Typer would take an empty variable for none, and leave the server open.
    key = os.environ.get("SWITCHGLU_API_KEY") if api_key is None else api_key
    if key is not None and not (key and all("!" <= char <= "~" for char in key)):
        raise ValueError("the API key is empty or has odd characters: expected visible ASCII")
    if math.isnan(client_timeout):
        raise ValueError("--client-timeout is nan: expected a number of seconds")
    origins = [read_origin(each) for each in allow_origin or []]
    hosts = [read_host(each) for each in allow_host or []]
    settings = Settings(
        name or _public_name(model), max_sequences, max_sequences + max_queue, client_timeout
    )
    out = terminal.console(stderr=True)
    options.use_threads(threads)

    with _bind(host, port) as listener:
        path = find_model(model)
        with closing(Prompter(path)) as prompter:
            decoder = models.load(
                path, device, dtype, bits, group_size, mode, batch_invariant, act_bits, gpu_memory
            )
            batcher = _core.Batcher(
                decoder,
                cache_tokens,
                max_sequences,
                prefix_cache,
                snapshots,
                has_log_probs=True,
                speculate=speculate,
            )
            guides = Guides(prompter.tokenizer, decoder.vocab_size, decoder.eos_ids)
            size = terminal.format_bytes(batcher.cache_bytes)
            out.print(
                f"{models.describe(decoder, batcher)}; {size} of KV cache for "
                f"{terminal.plural(max_sequences, 'sequence')} of up to {batcher.max_length} tokens"
            )
            if speculate:
                out.print(f"Up to {speculate} {models.describe_drafts(batcher)}")
            address, port = listener.getsockname()[:2]
            is_local = ipaddress.ip_address(address).is_loopback
            # Nobody can tell by which names a network knows this machine, unless they are given.
            access = Access(key, origins, [host.lower(), *hosts] if is_local or hosts else None)
            if key is None and not is_local:
                out.print("There is no API key, so whoever reaches this address may use the model.")
            url = (
                f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
            )
            ready = f"Serving {terminal.printable(settings.name)} at {url}"
            announce = partial(out.print, ready, soft_wrap=True)
            run(listener, batcher, prompter, guides, settings, access, announce)
    models.show_profile(batcher.profile())


def _public_name(model: str) -> str:
    """A folder's path would tell clients about this machine, and the name of its user."""
    path = Path(model)
    if not path.exists():
        return model
    return path.resolve().name if path.name in ("", "..") else path.name


def _bind(host: str, port: int) -> socket.socket:
    """A taken port is found before the model is loaded, and nobody can connect until it is."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        if not host:  # To `bind`, it means every address.
            raise OSError("expected an address, such as 127.0.0.1")
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise OSError(f"cannot listen on {host!r}, port {port}: {error}") from error
    return listener
