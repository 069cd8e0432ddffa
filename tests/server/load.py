"""`make test-load`: a real server answers mixed requests from many clients, with right replies and flat memory.

Each reply is compared with that of the same request run alone, in this process and from an empty cache. Options that
this script does not know, such as `--quantize`, are those of the model. It reads memory from /proc, so it needs Linux.
"""

import argparse
import collections
import contextlib
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import openai

from treadle import models
from treadle.cli.model_options import add_model_arguments, load_model

KEY = "load-test"
TOPICS = ["rivers", "the moon", "bread", "chess", "volcanoes", "prime numbers", "bees", "Rome", "jazz", "café culture"]
ASKS = ["Tell me about {}.", "Write a poem on {}.", "List three facts about {}.", "Why do people care about {}?"]
KINDS = {"whole": 36, "streamed": 36, "hangs up mid-stream": 10, "hangs up while waiting": 8, "bad": 10}
"""The share of each, in per cent."""
FAULTS = [{"n": 2}, {"temperature": 9}, {"stop": [""]}, {"prompt": "many words " * 10_000}]
REPEATS = 4
"""How often a case comes up, on average. Repeats meet other neighbours, and prefixes that are still cached."""
MODEL_OPTIONS = ["--context=2048", "--cache-mib=200"]
"""The cache takes memory as it fills. This one is full early in the run, and then has to evict."""
ALLOWED_GROWTH = 0.03
"""Of resident memory, over the second half of the run. In the first, programs compile and caches fill."""


@dataclass
class Case:
    """A request, and the text, finish reason and token counts that it gets alone."""

    request: dict
    expected: tuple


def draw_case(model, generator):
    question = generator.choice(ASKS).format(generator.choice(TOPICS))
    prompt = [{"role": "user", "content": question}]
    form = generator.choices(["text", "question", "follow-up", "long"], [3, 4, 2, 1])[0]
    if form == "text":
        prompt = question
    elif form == "follow-up":
        prompt += [{"role": "assistant", "content": "Gladly."}, {"role": "user", "content": "Go on."}]
    elif form == "long":
        prompt.insert(0, {"role": "system", "content": "You know of " + ", ".join(generator.choices(TOPICS, k=120))})

    sampling = {"temperature": 0}
    if generator.random() < 0.5:
        sampling = {"temperature": 0.8, "top_p": generator.choice([0.9, 1]), "seed": generator.randrange(1000)}
    if generator.random() < 0.3:
        sampling |= {"presence_penalty": 0.5, "frequency_penalty": 0.3}
    max_tokens, stop = generator.randint(1, 24), generator.choice([[], [], ["."], [" and", ","]])

    model.session.reset()
    generation = model.generate(prompt, max_tokens, models.Sampler(**sampling), raw=form == "text", stop=stop)
    text = "".join(generation)
    reason = "stop" if generation.ending.startswith("stop") else "length"
    request = {"prompt" if form == "text" else "messages": prompt, "max_tokens": max_tokens, "stop": stop, **sampling}
    return Case({"model": "any", **request}, (text, reason, len(generation.prompt), len(generation.tokens)))


class Clients:
    """Each method sends one request of its kind, and returns what was wrong with the answer, if anything."""

    def __init__(self, port):
        self._port = port
        self._client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def _create(self, request, **options):
        endpoint = self._client.chat.completions if "messages" in request else self._client.completions
        return endpoint.create(**request | options)

    def _connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port))

    def whole(self, case):
        reply = self._create(case.request)
        (choice,) = reply.choices
        text = choice.message.content if "messages" in case.request else choice.text
        return compare(case, text, choice.finish_reason, reply.usage)

    def streamed(self, case):
        *chunks, last = self._create(case.request, stream=True, stream_options={"include_usage": True})
        choices = [chunk.choices[0] for chunk in chunks]
        pieces = [choice.delta.content or "" if "messages" in case.request else choice.text for choice in choices]
        return compare(case, "".join(pieces), choices[-1].finish_reason, last.usage)

    def hangs_up_mid_stream(self, case):
        with self._create(case.request, stream=True, max_tokens=4000, stop=[]) as stream:
            next(stream), next(stream)

    def hangs_up_while_waiting(self, case):
        path = "/v1/chat/completions" if "messages" in case.request else "/v1/completions"
        with self._connection() as connection:
            body = json.dumps(case.request | {"max_tokens": 4000, "stop": []})
            connection.request("POST", path, body, {"Authorization": f"Bearer {KEY}"})
            time.sleep(random.uniform(0, 0.5))

    def bad(self, case):
        request = {"model": "any", "prompt": "Hello"} | random.choice(FAULTS)
        try:
            self._create(request)
        except openai.BadRequestError:
            return None
        return f"{request!s:.100} was not refused"

    def health(self):
        with self._connection() as connection:
            connection.request("GET", "/health")
            return json.loads(connection.getresponse().read())


def compare(case, text, finish_reason, usage):
    actual = (text, finish_reason, usage.prompt_tokens, usage.completion_tokens)
    return None if actual == case.expected else f"{case.request}\n  gave  {actual}\n  alone {case.expected}"


def resident_megabytes(process):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def time_health(clients, done):
    waits = []
    while not done.wait(0.1):
        started = time.perf_counter()
        clients.health()
        waits.append(time.perf_counter() - started)
    return waits


def run_load(process, clients, plan, client_count):
    """Prints the figures, and returns the faults."""
    memory, done = [], threading.Event()

    def send(kind, case):
        fault = getattr(clients, re.sub("[ -]", "_", kind))(case)
        memory.append(resident_megabytes(process))
        return fault

    started = time.perf_counter()
    with ThreadPoolExecutor(1) as monitor, ThreadPoolExecutor(client_count) as pool:
        timing = monitor.submit(time_health, clients, done)
        try:
            faults = [fault for fault in pool.map(send, *zip(*plan)) if fault]
        finally:
            done.set()
    seconds, waits = time.perf_counter() - started, timing.result()

    tokens = sum(case.expected[3] for kind, case in plan if kind in ("whole", "streamed"))
    print(f"{len(plan)} requests from {client_count} clients:", dict(collections.Counter(kind for kind, _ in plan)))
    print(f"{len(faults)} wrong; {tokens} tokens compared; {seconds:.0f} s")
    print(f"/health: median {1000 * statistics.median(waits):.0f} ms, longest {1000 * max(waits):.0f} ms")
    tenths = [statistics.median(memory[len(memory) * n // 10 : len(memory) * (n + 1) // 10]) for n in range(10)]
    print("Resident MB in each tenth of the run:", *(f"{size:.0f}" for size in tenths))
    if tenths[-1] > tenths[4] * (1 + ALLOWED_GROWTH):
        faults.append(f"memory grew from {tenths[4]:.0f} to {tenths[-1]:.0f} MB in the second half")
    time.sleep(1)  # For the last hang-up to arrive.
    if left := clients.health()["requests"]:
        faults.append(f"{left} requests still hold a place")
    return faults


def main():
    warnings.filterwarnings("ignore", "deprecated")  # OpenAI's client says so of text completions.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=16)
    given = [*MODEL_OPTIONS, *sys.argv[1:]]
    arguments, model_options = parser.parse_known_args(given)
    add_model_arguments(parser)
    model, generator = load_model(parser.parse_args(given)), random.Random(0)
    cases = [draw_case(model, generator) for _ in range(arguments.requests // REPEATS)]
    kinds = generator.choices(list(KINDS), list(KINDS.values()), k=arguments.requests)
    plan = [(kind, generator.choice(cases)) for kind in kinds]

    command = [sys.executable, "-m", "treadle", "serve", "--port=0", f"--api-key={KEY}", *model_options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as reader:
        try:
            announcement = process.stderr.readline()
            print(announcement, end="", flush=True)
            log = reader.submit(process.stderr.read)
            clients = Clients(int(re.search(r":(\d+)/v1", announcement)[1]))
            faults = run_load(process, clients, plan, arguments.clients)
        finally:
            process.terminate()
    if process.returncode or log.result():
        faults.append(f"the server ended with status {process.returncode}, and logged: {log.result()}")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
