"""Open the playground of a real server in a real browser. Without a browser, every test fails."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
import speaking
from oracles import load
from playwright.sync_api import expect, sync_playwright
from servers import PATIENCE, Scripted, in_process

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")


@pytest.fixture(scope="session")
def browser():
    names = [os.environ["BROWSER_PATH"]] if "BROWSER_PATH" in os.environ else BROWSERS
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.exit(f"Found none of {', '.join(names)}. Install Chromium, or set BROWSER_PATH.", 1)
    expect.set_options(timeout=1000 * PATIENCE / 4)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="session")
def model(browser):
    return load(speaking.merged())


@pytest.fixture(scope="session")
def server(model):
    with in_process(model) as client:
        yield client


@pytest.fixture(scope="session")
def scripted(model):
    """A server that routes for itself, but writes what its `engine` is told to."""
    engine = Scripted()
    with in_process(model, engine) as client:
        client.engine = engine
        yield client


@pytest.fixture
def visit(browser):
    """visit(server, page) opens the playground in a new profile, which `options` describe.

    A test fails if the page throws, breaks its policy, or asks anything of another host.
    """
    contexts, faults = [], []

    def open_page(server, name="chat", **options):
        origin = f"127.0.0.1:{server.base_url.port}"

        def check_request(request):
            if urlsplit(request.url.removeprefix("blob:")).netloc != origin:
                faults.append(request.url)

        def check_message(message):
            # The browser logs every error status, which some tests ask for.
            if message.type == "error" and "Failed to load resource" not in message.text:
                faults.append(message.text)

        contexts.append(context := browser.new_context(**options))
        context.on("request", check_request)
        context.on("console", check_message)
        context.on("weberror", lambda fault: faults.append(fault.error))
        page = context.new_page()
        page.goto(f"http://{origin}/#{name}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
