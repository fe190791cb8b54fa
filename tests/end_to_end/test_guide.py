"""Run every example of the guide and the README, in order, on tiny models.

The examples are read from the pages. Only sizes, the port and the Hub user's name are changed:
tiny models take the real ones' names, in a folder and on the Hub stand-in.
"""

import argparse
import contextlib
import json
import re
import shlex
import shutil
import socket
import threading
import time
import urllib.request
from pathlib import Path

import hub_stand_in
import peft
import pytest
import tiny
import torch
import uvicorn
from markdown_it import MarkdownIt
from paths import ROOT
from transformers import AutoModelForCausalLM

from mediator_hf import cli, inspect

GUIDE = ["merging", "checking", "publishing", "running", "serving", "editing", "tuning"]
BASE = "HuggingFaceTB/SmolLM2-135M"
# A router is large beside a tiny model, and a few tokens calibrate one. The last flag wins.
MERGE_SIZES = ["--budget", "1", "--calibration-tokens", "64"]
PATIENCE = 120

# A command with one of these in it is not run. One of ours must still parse.
NOT_RUN = {
    "pip install": "test_install.py installs the package",
    "hf auth login": "the stand-in is logged in already",
    "--host 0.0.0.0": "tests listen only on loopback",
    "--engine vllm": "it needs vLLM",
    "--engine llama.cpp": "it needs llama.cpp",
    "--target": "only those two engines would use the merge, so it gets a dry run",
}


def append_rows(file, rows):
    with Path(file).open("a", encoding="utf-8") as output:
        output.writelines(json.dumps(row) + "\n" for row in rows)


def save_inputs(hub, home):
    """Save the models and prompts that a reader is assumed to have."""
    base = tiny.base_model(num_hidden_layers=2)
    hub.add(BASE, tiny.save(base, home / "base"))
    hub.add(f"{BASE}-Instruct", tiny.save(tiny.fine_tuned(base, "chat"), home / "chat"))
    for folder in ("math-model", "math-v2", "sql-model"):
        tiny.save(tiny.fine_tuned(base, folder), folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        peft.get_peft_model(base, config).save_pretrained("code-lora")
    for name in ("billing", "shipping"):
        shutil.copytree("code-lora", Path("adapters", name))
        Path("adapters", name, "description.txt").write_text(f"questions about {name}")

    for name, wrapper in (("math", "Question: {}\nAnswer:"), ("code", "{}"), ("sql", "{}")):
        rows = [{"prompt": wrapper.format(t), "response": t[:4]} for t in tiny.prompts(name, 20)]
        append_rows(f"{name}.jsonl", rows)
    for file, name in (("math.valid", "math"), ("dates", "dates"), ("everyday", "qa")):
        texts = tiny.prompts(name, 20, seed=1)
        append_rows(f"{file}.jsonl", [{"prompt": text, "response": "12"} for text in texts])
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": text[:4]}]
        for text in tiny.prompts("chat", 20)
    ]
    append_rows("chats.jsonl", [{"messages": messages} for messages in chats])


def curl(words):
    """Make the request that curl would, so that the machine need not have it."""
    parser = argparse.ArgumentParser()
    parser.add_argument("url")
    parser.add_argument("-H", action="append", default=[])
    parser.add_argument("-d", type=str.encode)
    parser.add_argument("-X")
    asked = parser.parse_args(words)
    headers = dict(header.split(": ") for header in asked.H)
    request = urllib.request.Request(asked.url, asked.d, headers, method=asked.X)
    with urllib.request.urlopen(request, timeout=PATIENCE) as reply:
        reply.read()


@contextlib.contextmanager
def serving(words):
    """Run `mediator serve` in a thread, which stands in for the reader's second terminal."""
    servers, run = [], uvicorn.Server.run

    def remember_and_run(server, *arguments, **options):
        servers.append(server)
        run(server, *arguments, **options)

    thread = threading.Thread(target=cli.main, args=(words,), daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", remember_and_run)
        thread.start()
        deadline = time.monotonic() + PATIENCE
        while not (servers and servers[0].started):
            assert thread.is_alive() and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.01)
    try:
        yield
    finally:
        servers[0].should_exit = True
        thread.join(PATIENCE)


class Reader:
    """Does what a page says. Files last from page to page, but variables and servers do not."""

    def __init__(self):
        self.not_run = set()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = str(free.getsockname()[1])

    def follow(self, page):
        """Run the page's blocks, and return the variables that its Python left."""
        variables = {}
        tokens = MarkdownIt().parse((ROOT / page).read_text(encoding="utf-8"))
        with contextlib.ExitStack() as servers:
            for block in (token for token in tokens if token.type == "fence"):
                text = block.content.replace("127.0.0.1:8000", f"127.0.0.1:{self.port}")
                text = text.replace("you/", "me/")
                if block.info == "python":
                    # The padding makes a traceback give the line of the page.
                    padding = "\n" * (block.map[0] + 1)
                    exec(compile(padding + text, ROOT / page, "exec"), variables)
                elif block.info == "bash":
                    for command in text.replace("\\\n", "").splitlines():
                        self.run(command, servers)
                elif title := re.fullmatch(r'(?:json|yaml) title="(.+)"', block.info):
                    with Path(title[1]).open("a", encoding="utf-8") as file:
                        file.write(text)
                else:
                    assert block.info == "text", f"{page} has a block that nothing runs:\n{text}"
        return variables

    def run(self, command, servers):
        words = shlex.split(command, comments=True)
        if skipped := {part for part in NOT_RUN if part in command}:
            self.not_run |= skipped
            if "mediator" in words:
                assert cli.parse(words[words.index("mediator") + 1 :]).other_flags == [], command
            if skipped == {"--target"}:
                assert cli.main([*words[1:], *MERGE_SIZES, "--dry-run"]) == 0, command
            return
        match words:
            case ["mediator", "serve", *rest]:
                servers.close()
                servers.enter_context(serving(["serve", *rest, "--port", self.port]))
            case ["mediator", "merge", *rest]:
                assert cli.main(["merge", *rest, *MERGE_SIZES]) == 0, command
            case ["mediator", "tune", *rest]:
                assert cli.main(["tune", *rest, "--steps", "2"]) == 0, command
            case ["mediator", *rest]:
                assert cli.main(rest) == 0, command
            case ["ln", "-s" | "-sfn", target, link]:
                Path(link).unlink(missing_ok=True)
                Path(link).symlink_to(target)
            case ["curl", *rest]:
                curl(rest)
            case _:
                pytest.fail(f"this command is neither run nor listed in NOT_RUN: {command}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("MEDIATOR_API_KEY", raising=False)
    with hub_stand_in.running(tmp_path / "home") as hub:
        save_inputs(hub, tmp_path / "home")
        yield hub


def test_the_readme_runs(hub):
    reader = Reader()
    variables = reader.follow("README.md")
    assert variables["generator"].model.config.expert_names == ["math", "chat", "base"]
    assert reader.not_run == {"pip install"}


def test_no_page_of_the_guide_is_left_out():
    assert {path.stem for path in (ROOT / "docs").glob("*.md")} == {*GUIDE, "contributing"}


def test_the_guide_runs_in_order(hub):
    reader = Reader()
    variables = {page: reader.follow(f"docs/{page}.md") for page in GUIDE}
    assert reader.not_run == NOT_RUN.keys()

    assert len(variables["checking"]["scores"].rows) == 3
    assert hub.repositories["me/merged"].private and hub.repositories["me/merged-copy"].private
    assert variables["running"]["model"].config.expert_names == ["math", "code", "chat", "base"]
    assert variables["running"]["coefficients"].grad.all()
    assert variables["serving"]["reply"].expert in variables["serving"]["reply"].route
    assert variables["serving"]["parsed"].choices[0].message.parsed.difficulty in ("easy", "hard")
    assert len(Path("routes.jsonl").read_text().splitlines()) == 4

    assert variables["tuning"]["model"].config.mixes.keys() == inspect("tuned-2").topics.keys()

    # The last push replaced the first merge with the edited one.
    inspect("me/merged", verify=True)
    published = AutoModelForCausalLM.from_pretrained("me/merged")
    assert set(published.config.expert_names) == {"math", "chat", "sql", "base"}


@pytest.mark.parametrize(
    "block",
    [
        "```bash\nmediator inspect merged --no-such-flag\n```",
        "```bash\nmediator serve merged --engine vllm --no-such-flag\n```",
        "```bash\nmediator inspect no-such-folder/\n```",
        "```bash\nmake test\n```",
        "```sh\nmediator --version\n```",
        "```python\nfrom mediator_hf import no_such_name\n```",
    ],
)
def test_a_wrong_or_unknown_example_fails(block, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    page = tmp_path / "page.md"
    page.write_text(block)
    with pytest.raises((AssertionError, ImportError, pytest.fail.Exception)):
        Reader().follow(page)
