"""A real server on loopback, with real sockets."""

import http.client
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from base64 import b64decode
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import httpx
import numpy as np
import pytest
import torch
from PIL import Image

from optica import OpticaPipeline
from optica.config.generation import VideoShape
from optica.errors import ConfigError, KernelError, NonFiniteOutputError, OutOfMemoryError
from optica.serving import connections, routes
from optica.serving.listener import ServerConfig, format_server_url, open_listener
from optica.serving.server import create_server
from tests.utils import training_runs
from tests.utils.common import require_tool

RED_PROMPT = "a red ball on black"
BLUE_PROMPT = "a blue box on black"
TOKEN = "0123456789abcdef"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
SHORT_STREAM_BODY = {"prompt": RED_PROMPT, "seconds": 0.1}
RAW_STATUS_REQUEST = b"GET /v1/status HTTP/1.1\r\nHost: localhost\r\n\r\n"
RAW_STREAM_REQUEST = (
    b"POST /v1/streams HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    b'Content-Length: 15\r\n\r\n{"prompt": "a"}'
)
# Returns the index of the RGB channel with the largest sum on the canvas.
GET_DOMINANT_CHANNEL = """() => {
  const { data } = document.querySelector("canvas").getContext("2d").getImageData(0, 0, 64, 64);
  const sums = [0, 1, 2].map((c) => data.filter((_, i) => i % 4 == c).reduce((a, b) => a + b));
  return sums.indexOf(Math.max(...sums));
}"""

wait_until = partial(training_runs.wait_until, timeout_seconds=30)


class FakeStreamFunction:
    """A model that yields noise, which fills a socket quickly. It counts each prompt's chunks."""

    def __init__(self, frame_size=256, error=None):
        self.chunk_counts = Counter()
        self._frame_size = frame_size
        self._error = error  # raised for the prompt "fail"

    def __call__(self, prompt, steer, on_step):
        while True:
            on_step()
            if prompt == "fail":
                raise self._error
            self.chunk_counts[prompt] += 1
            yield torch.randint(256, (2, self._frame_size, self._frame_size, 3), dtype=torch.uint8)

    def is_stalled(self, prompt):
        previous_count = self.chunk_counts[prompt]
        time.sleep(0.3)
        return previous_count > 0 and self.chunk_counts[prompt] == previous_count


@contextmanager
def run_server(stream_function, max_running=2, max_queued=1, token=None):
    """Run a server on a thread, and yield an HTTP client of its API."""
    config = ServerConfig(
        port=0,
        allowed_hosts=("video.test",) if token else (),
        max_running_streams=max_running,
        max_queued_streams=max_queued,
        token=token,
    )
    server = create_server(stream_function, VideoShape(10**6, 64, 64, fps=16), config)
    with open_listener(config) as listener:
        api_url = f"{format_server_url(listener)}/v1/"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=api_url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def open_stream(client, **body):
    """Start a stream, and yield its first event and an iterator over the others."""
    with client.stream("POST", "streams", json={"prompt": RED_PROMPT} | body) as response:
        assert response.status_code == 200
        events = map(json.loads, response.iter_lines())
        yield next(events), events


def decode_frames(events):
    jpegs = [b64decode(image) for event in events for image in event.get("images", ())]
    return np.stack([Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]).astype(int)


def get_status(client):
    return client.get("status").json()


def open_connection(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=30)


def read_until_closed(connection):
    return b"".join(iter(partial(connection.recv, 2**16), b""))


@pytest.fixture(scope="module")
def stream_bundled_model():
    pipeline = OpticaPipeline.from_pretrained(subfolder="distilled", device="cpu")
    return partial(pipeline.stream, num_frames=10**6, seed=0)


@pytest.fixture(scope="module")
def authenticated_server():
    """The client and the model of a server that requires `TOKEN`."""
    model = FakeStreamFunction()
    with run_server(model, token=TOKEN) as client:
        yield client, model


def test_concurrent_streams_after_disconnect_match_direct_generation(stream_bundled_model):
    def generate_frames(prompt, seed):
        return torch.cat(list(stream_bundled_model(prompt, seed=seed, num_frames=8)))[:7].numpy()

    expected_red = generate_frames(RED_PROMPT, seed=1)
    expected_blue = generate_frames(BLUE_PROMPT, seed=2)
    with run_server(stream_bundled_model) as client:
        with open_stream(client, prompt="green") as (_, abandoned_events):
            for _ in range(3):
                next(abandoned_events)
        with (
            open_stream(client, seed=1, seconds=7 / 16) as (metadata, red_stream),
            open_stream(client, prompt=BLUE_PROMPT, seed=2, seconds=7 / 16) as (_, blue_stream),
        ):
            red_events = list(red_stream)
            blue_events = list(blue_stream)
    assert metadata["frames"] == 7
    assert metadata["fps"] == 16
    assert red_events[-1] == {"done": True}
    assert [event["frame"] for event in red_events[:-1]] == [0, 1, 2, 4, 6]
    assert abs(decode_frames(red_events) - expected_red).mean() < 1.5
    assert abs(decode_frames(blue_events) - expected_blue).mean() < 1.5


@pytest.mark.slow
def test_prompt_update_applies_from_reported_frame(stream_bundled_model):
    with (
        run_server(stream_bundled_model) as client,
        open_stream(client, paced=True, seconds=2) as (metadata, stream),
    ):
        events = [next(stream), next(stream)]
        response = client.put(f"streams/{metadata['id']}/prompt", json={"prompt": BLUE_PROMPT})
        assert response.status_code == 204
        events.extend(stream)
    change_frame = next(event["frame"] for event in events if event["prompt"] == BLUE_PROMPT)
    chunks = stream_bundled_model(RED_PROMPT, steer={change_frame: BLUE_PROMPT}, num_frames=32)
    expected = torch.cat(list(chunks)).numpy()
    assert abs(decode_frames(events) - expected).mean((1, 2, 3)).max() < 2


def test_prompt_update_of_unknown_stream_returns_404(authenticated_server):
    client, _ = authenticated_server
    response = client.put(
        "streams/none/prompt", json={"prompt": BLUE_PROMPT}, headers=AUTHORIZATION
    )
    assert response.status_code == 404


def test_slow_client_does_not_block_other_streams():
    model = FakeStreamFunction()
    with run_server(model) as client, open_stream(client, prompt="slow") as (_, slow_events):
        wait_until(lambda: model.is_stalled("slow"))
        stalled_count = model.chunk_counts["slow"]
        with open_stream(client, seconds=2) as (_, events):
            assert len(decode_frames(events)) == 32
        assert model.chunk_counts["slow"] == stalled_count
        frame_indices = [next(slow_events)["frame"] for _ in range(stalled_count + 2)]
        assert frame_indices == list(range(0, 2 * stalled_count + 4, 2))


def test_disconnect_stops_generation_within_one_step():
    step_count = 0

    def denoise_forever(prompt, steer, on_step):
        nonlocal step_count
        while True:
            time.sleep(0.01)
            step_count += 1
            on_step()
        yield

    with run_server(denoise_forever) as client:
        with open_stream(client):
            wait_until(lambda: step_count > 0)
        wait_until(lambda: get_status(client)["running"] == 0)
        step_count_at_disconnect = step_count
        time.sleep(0.2)
        assert step_count <= step_count_at_disconnect + 1


def test_queue_is_bounded_and_advances():
    model = FakeStreamFunction()
    with run_server(model, max_running=1) as client, ExitStack() as running_stream:
        running_stream.enter_context(open_stream(client))
        with open_stream(client, prompt="disconnects") as (metadata, _):
            assert metadata["queued"] == 1
        wait_until(lambda: get_status(client)["waiting"] == 0)
        with open_stream(client, prompt="next", seconds=1) as (_, events):
            response = client.post("streams", json={"prompt": RED_PROMPT})
            assert response.status_code == 503
            assert "1 waiting" in response.json()["detail"]
            assert set(model.chunk_counts) <= {RED_PROMPT}
            running_stream.close()
            assert len(decode_frames(events)) == 16


@pytest.mark.parametrize("frame_size", [16, 512], ids=["small lines", "multi-segment lines"])
def test_stalled_client_is_evicted_without_filling_the_send_buffer(frame_size, monkeypatch):
    monkeypatch.setattr(routes, "SEND_TIMEOUT_SECONDS", 0.5)
    with (
        run_server(FakeStreamFunction(frame_size), max_running=1) as client,
        open_stream(client) as (_, stalled_events),
    ):
        with open_stream(client, seconds=0.1) as (_, queued_events):
            assert len(decode_frames(queued_events)) == 2
        wait_until(lambda: get_status(client)["running"] == 0)
        *buffered_events, last_event = stalled_events
    assert last_event == {"error": "the client read nothing for 0.5 s"}
    assert len(json.dumps(buffered_events[:-1])) < 2**20  # a default send buffer holds 4 MB


@pytest.mark.parametrize(
    "sent_bytes, response_count",
    [
        pytest.param(b"", 0, id="nothing"),
        pytest.param(RAW_STREAM_REQUEST[:40], 0, id="partial headers"),
        pytest.param(RAW_STREAM_REQUEST[:-5], 0, id="partial body"),
        pytest.param(RAW_STATUS_REQUEST + b"GET", 1, id="partial second request"),
    ],
)
def test_incomplete_request_times_out(sent_bytes, response_count, monkeypatch, caplog):
    monkeypatch.setattr(connections, "REQUEST_TIMEOUT_SECONDS", 0.5)
    with run_server(FakeStreamFunction()) as client, open_connection(client) as connection:
        connection.sendall(sent_bytes)
        response = connection.recv(2**16)
        if response:
            connection.sendall(b" ")  # cancels uvicorn's own keep-alive timeout
        assert (response + read_until_closed(connection)).count(b"HTTP/1.1") == response_count
    assert not caplog.records


def test_idle_connections_over_the_limit_do_not_block_requests_forever(monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_TIMEOUT_SECONDS", 0.5)
    with run_server(FakeStreamFunction()) as client, ExitStack() as stack:
        for _ in range(270):
            stack.enter_context(open_connection(client))
        wait_until(lambda: client.get("status").status_code == 200)


def test_stream_outlives_the_request_timeout(monkeypatch):
    monkeypatch.setattr(connections, "REQUEST_TIMEOUT_SECONDS", 0.5)
    with (
        run_server(FakeStreamFunction(frame_size=16)) as client,
        open_stream(client, paced=True, seconds=1.5) as (_, events),
    ):
        assert list(events)[-1] == {"done": True}


def test_connection_that_never_reads_is_aborted(monkeypatch):
    monkeypatch.setattr(routes, "SEND_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(connections, "ABORT_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(connections, "SPARE_CONNECTIONS", 1)  # so a second connection gets 503
    with (
        run_server(FakeStreamFunction(), max_running=1, max_queued=0) as client,
        open_connection(client) as connection,
    ):
        connection.sendall(RAW_STREAM_REQUEST)
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: client.get("status").status_code == 200)


@pytest.mark.parametrize("error_class", [RuntimeError, KernelError])
def test_internal_error_ends_one_stream_and_is_only_logged(error_class, caplog):
    with run_server(FakeStreamFunction(error=error_class("/secret/path"))) as client:
        with open_stream(client, prompt="fail") as (_, events):
            assert list(events) == [{"error": "the server failed: see its log"}]
        with open_stream(client, seconds=0.1) as (_, events):
            assert len(decode_frames(events)) == 2
    assert "/secret/path" in caplog.text


@pytest.mark.parametrize("error_class", [ConfigError, NonFiniteOutputError, OutOfMemoryError])
def test_optica_error_is_reported_to_client(error_class, caplog):
    with (
        run_server(FakeStreamFunction(error=error_class("the cause"))) as client,
        open_stream(client, prompt="fail") as (_, events),
    ):
        assert list(events) == [{"error": "the cause"}]
    assert not caplog.records


def check_stream_is_rejected(server, content, headers, status_code, message):
    client, model = server
    initial_chunk_counts = model.chunk_counts.copy()
    headers = headers | {"Content-Type": "application/json"}
    response = client.post("streams", content=content, headers=headers)
    assert response.status_code == status_code
    assert message in response.json()["detail"]
    assert model.chunk_counts == initial_chunk_counts


@pytest.mark.parametrize(
    "headers, status_code, message",
    [
        ({}, 401, "token"),
        ({"Authorization": "Bearer é".encode()}, 401, "token"),
        (AUTHORIZATION | {"Host": "other.test"}, 403, "--allow-host"),
        (AUTHORIZATION | {"Host": "localhost.other.test:80"}, 403, "--allow-host"),
        (AUTHORIZATION | {"Origin": "http://other.test"}, 403, "origins"),
        (AUTHORIZATION | {"Origin": "http://127.0.0.1:1"}, 403, "origins"),
        (AUTHORIZATION | {"Origin": "null"}, 403, "origins"),
    ],
)
def test_invalid_headers_are_rejected(headers, status_code, message, authenticated_server):
    content = json.dumps(SHORT_STREAM_BODY)
    check_stream_is_rejected(authenticated_server, content, headers, status_code, message)


@pytest.mark.parametrize(
    "body, status_code, message",
    [
        ({"prompt": "a" * 40_000}, 413, "32,768 bytes, got 40,014"),
        ({"prompt": "a" * 4001}, 422, "body.prompt"),
        ({"prompt": "\ud800"}, 422, "body.prompt"),
        (SHORT_STREAM_BODY | {"seed": -1}, 422, "body.seed"),
        (SHORT_STREAM_BODY | {"seed": 2**64}, 422, f"less than {2**64}, got {2**64}"),
        (SHORT_STREAM_BODY | {"seconds": float("nan")}, 422, "body.seconds"),
        (SHORT_STREAM_BODY | {"seconds": 1e308}, 422, "at most 62500 seconds"),
        (SHORT_STREAM_BODY | {"height": 4096}, 422, "body.height"),
    ],
)
def test_invalid_body_is_rejected(body, status_code, message, authenticated_server):
    content = json.dumps(body)
    check_stream_is_rejected(authenticated_server, content, AUTHORIZATION, status_code, message)


def test_chunked_body_is_rejected(authenticated_server):
    content = iter([b"{}"])
    check_stream_is_rejected(authenticated_server, content, AUTHORIZATION, 411, "Content-Length")


def test_allowed_host_is_accepted_in_any_case(authenticated_server):
    client, _ = authenticated_server
    headers = AUTHORIZATION | {"Host": "Video.test", "Origin": "https://video.test"}
    assert client.post("streams", json=SHORT_STREAM_BODY, headers=headers).status_code == 200


def test_rejection_reaches_client_that_is_still_sending_its_body():
    with run_server(FakeStreamFunction()) as client:
        connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
        with closing(connection):
            # Larger than the socket buffers, so the send completes only if the server reads it.
            connection.request("POST", "/v1/streams", body=bytes(2**25))
            response = connection.getresponse()
            assert response.status == 413
            assert "32,768 bytes" in json.load(response)["detail"]


@pytest.mark.parametrize("depth", [100, 15_000])
def test_deeply_nested_json_is_rejected(depth, caplog):
    body = '{"prompt": ' + "[" * depth + "]" * depth + "}"
    with run_server(FakeStreamFunction()) as client:
        headers = {"Content-Type": "application/json"}
        response = client.post("streams", content=body, headers=headers)
    assert response.status_code in (400, 422)  # 400 if Python's parser reaches its depth limit
    assert len(response.text) < 200
    assert not caplog.records


def test_header_size_limit():
    with run_server(FakeStreamFunction()) as client:
        assert client.get("status", headers={"Cookie": "a" * 60_000}).status_code == 200
        # 400 if the parser reaches the limit before it has received the last header.
        assert client.get("status", headers={"Cookie": "a" * 70_000}).status_code in (400, 431)


@pytest.mark.parametrize(
    "flags, token, message",
    [
        ("--host 0.0.0.0", None, "a token is required"),
        ("--allow-host video.test", None, "a token is required"),
        ("", "short", "only 5 characters"),
        ("", "é" * 16, "not printable ASCII"),
    ],
)
def test_serve_rejects_missing_or_invalid_token(flags, token, message, run_cli, monkeypatch):
    monkeypatch.setattr(socket, "create_server", None)  # so that this test can never listen
    monkeypatch.delenv("OPTICA_TOKEN", raising=False)
    if token is not None:
        monkeypatch.setenv("OPTICA_TOKEN", token)
    result = run_cli(f"serve {flags}")
    assert result.exit_code == 1
    assert message in result.stderr
    assert "OPTICA_TOKEN" in result.stderr


@contextmanager
def run_serve_command():
    """Run `optica serve` in a subprocess, and yield its URL and the process."""
    with subprocess.Popen(
        [sys.executable, "-m", "optica", "serve", "--port", "0", "--device", "cpu"],
        env=os.environ | {"OPTICA_TOKEN": TOKEN},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            yield url, process
        finally:
            process.terminate()


@pytest.mark.slow
def test_sigterm_ends_streams_with_error_event():
    with (
        run_serve_command() as (url, process),
        httpx.Client(base_url=f"{url}/v1/", headers=AUTHORIZATION, trust_env=False) as client,
        open_stream(client, paced=True) as (_, events),
    ):
        next(events)
        process.terminate()
        assert list(events)[-1] == {"error": "the server is stopping"}
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_web_page_plays_stream_and_changes_prompt(stream_bundled_model):
    require_tool("chromium")
    from playwright.sync_api import expect, sync_playwright

    offline_flags = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    expect.set_options(timeout=30_000)
    with run_server(stream_bundled_model, token=TOKEN) as client, sync_playwright() as playwright:
        browser_path = shutil.which("chromium")
        page = playwright.chromium.launch(
            executable_path=browser_path, args=offline_flags
        ).new_page()
        page_errors = []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.goto(str(client.base_url.join("/")))
        page.fill("#prompt", "a green ball on black")
        page.click("#submit-button")
        page.fill("#token", TOKEN)  # this field appears after the server responds with 401
        page.click("#submit-button")
        expect(page.locator("#first-frame-latency")).to_contain_text(" ms")
        expect(page.locator("#playback-fps")).to_contain_text(".")
        assert page.evaluate(GET_DOMINANT_CHANNEL) == 1

        prompt_with_markup = f"{BLUE_PROMPT} <img src=x>"
        page.fill("#prompt", prompt_with_markup)
        page.press("#prompt", "Enter")
        expect(page.locator("#status")).to_have_text(prompt_with_markup)
        wait_until(lambda: page.evaluate(GET_DOMINANT_CHANNEL) == 2)

        page.click("#stop-button")
        expect(page.locator("#submit-button")).to_have_text("Start")
        wait_until(lambda: client.get("status", headers=AUTHORIZATION).json()["running"] == 0)
        assert page_errors == []
