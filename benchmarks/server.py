"""Prints the tables of "Serving" in docs/performance.md: times through HTTP, and latencies under load."""

import asyncio
import json
import random
import re
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from artifacts import SMALLEST_AND_LARGEST, artifact, make_parser, parse_for_gpu, print_heading, print_row

import mpkc
from mpkc.tools.bench import time_generation

CLIENTS, KV_POSITIONS = (1, 4, 16, 64), 72 * 1024
ORDINARY_TOKENS, CONTROL_TOKENS = 151643, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
FIELDS = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}, "note": {"type": "string"}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": PERSON, "minItems": 100}}}
LIBRARY = Path(sysconfig.get_path("stdlib"))

rng = random.Random(0)


def add_tokenizer(folder: Path) -> None:
    """Gives the folder a tokenizer of Qwen3's size, so that the tokens have real text.

    It is trained on Python's library and on the installed packages, because the library alone has too few words.
    """
    if not (trained := folder.parent / "tokenizer.json").exists():
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        paths = sorted({*LIBRARY.rglob("*.py"), *Path(sysconfig.get_path("purelib")).rglob("*.py")})
        texts = (path.read_text(errors="replace") for path in paths)
        tokenizer.train_from_iterator(texts, ORDINARY_TOKENS, min_frequency=1, show_progress=False)
        assert tokenizer.get_vocab_size() == ORDINARY_TOKENS
        tokenizer.add_special_tokens(CONTROL_TOKENS)
        tokenizer.save(str(trained), pretty=False)
    (folder / "tokenizer.json").write_bytes(trained.read_bytes())
    (folder / "chat_template.jinja").write_text(TEMPLATE)


@contextmanager
def serving(folder: Path, *options: str, kv_positions: int = KV_POSITIONS) -> Iterator[int]:
    """Yields the port."""
    command = [
        sys.executable,
        "-m",
        "mpkc",
        "serve",
        str(folder),
        "--port=0",
        f"--kv-positions={kv_positions}",
        *options,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            yield next(int(match[1]) for line in process.stderr if (match := re.search(r":(\d+)/v1", line)))
        finally:
            process.terminate()
            sys.stderr.write(process.stderr.read())


@dataclass
class Timing:
    """Its times are milliseconds from before the client connects."""

    chunks: list[float] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def per_token(self) -> float:
        return float((self.chunks[-1] - self.chunks[0]) / (self.usage["completion_tokens"] - 1))


async def stream(port: int, leaves_after: int | None = None, **fields: Any) -> Timing:
    """An HTTP library would take more time for a chunk than the server does."""
    path = "chat/completions" if "messages" in fields else "completions"
    options = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0, "ignore_eos": True}
    body, timing, start = json.dumps(options | fields), Timing(), time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/{path} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    try:
        if leaves_after != 0 and b" 200 " not in (status := await reader.readline()):
            raise RuntimeError(f"{status!r} {await reader.read(1000)!r}")
        while len(timing.chunks) != leaves_after and not timing.usage:
            line = await reader.readuntil()
            if b'"choices":[]' in line:
                timing.usage = json.loads(line.removeprefix(b"data:"))["usage"]
            elif line.startswith(b'data: {"error"'):
                raise RuntimeError(line)
            elif line.startswith(b"data:"):
                timing.chunks.append((time.perf_counter() - start) * 1e3)
    finally:
        writer.close()
    return timing


def random_prompt(length: int) -> list[int]:
    return [rng.randrange(ORDINARY_TOKENS) for _ in range(length)]


async def per_token(port: int, **fields: Any) -> float:
    """The contexts centre on 128, as those of `mpkc bench` do."""
    timings = [await stream(port, prompt=random_prompt(32), max_tokens=192, **fields) for _ in range(6)]
    return float(np.median([timing.per_token for timing in timings[1:]]))


async def chat_turn(port: int, folder: Path) -> str:
    """Times the first token of a chat that has a long system message in the prefix cache, and a new question."""
    tokenizer = mpkc.load_tokenizer(folder)
    tokens = tokenizer.encode((LIBRARY / "argparse.py").read_text())
    system, timings = {"role": "system", "content": tokenizer.decode(tokens[:3995])}, []
    for first in range(5000, 6200, 100):
        question = {"role": "user", "content": tokenizer.decode(tokens[first : first + 23])}
        timings.append(await stream(port, messages=[system, question], max_tokens=1))
    usage, median = timings[-1].usage, np.median([timing.chunks[0] for timing in timings[1:]])
    return f"{median:.2f} ({usage['prompt_tokens_details']['cached_tokens']:,} of {usage['prompt_tokens']:,} cached)"


async def under_load(port: int, clients: int) -> list[str]:
    """Each client sends its next request when the last has ended. Their starts are spread over one request's time."""
    fields: dict[str, Any] = {"max_tokens": 128, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    spread = (await stream(port, prompt=random_prompt(256), **fields)).chunks[-1] / 1e3

    async def client(number: int) -> list[Timing]:
        await asyncio.sleep(spread * number / clients)
        return [await stream(port, prompt=random_prompt(256), **fields) for _ in range(4)]

    timings = [timing for of_client in await asyncio.gather(*map(client, range(clients))) for timing in of_client]
    gaps = np.concatenate([np.diff(timing.chunks) for timing in timings])
    series = [timing.chunks[0] for timing in timings], [timing.per_token for timing in timings], gaps
    return ["{:.1f}, {:.1f}".format(*np.percentile(values, [50, 99])) for values in series]


def main() -> None:
    options = parse_for_gpu(make_parser(__doc__, SMALLEST_AND_LARGEST))
    loads = []
    print_heading("Model", "`mpkc bench`", "Through HTTP", "Under a schema", "A chat turn's first token")
    for name in options.models:
        folder = artifact(name, options.compiled, max_batch=64)
        add_tokenizer(folder)
        with mpkc.load(folder, kv_positions=KV_POSITIONS) as model:
            bench = time_generation(model, 1, 128, steps=64, repeats=5)["ms_per_step"]
        with serving(folder) as port:
            times = bench, asyncio.run(per_token(port)), asyncio.run(per_token(port, response_format=SCHEMA))
            print_row(name, *(f"{value:.3f}" for value in times), asyncio.run(chat_turn(port, folder)))
            loads += [(name, clients, *asyncio.run(under_load(port, clients))) for clients in CLIENTS]
    print()
    print_heading("Model", "Clients", "First token", "A request's time per token", "Between two chunks")
    for row in loads:
        print_row(*row)


if __name__ == "__main__":
    main()
