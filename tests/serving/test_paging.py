"""A server with `expert_memory` answers as each expert does alone, whatever happens to another."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import desks
import hub_stand_in
import openai
import pytest
import speaking
import stored
from desks import NAMES, expert_bytes, stock
from servers import (
    PATIENCE,
    configured,
    connection,
    fetch,
    metric,
    reload,
    reloadable,
    text,
    wait_until,
)
from torch.multiprocessing.reductions import StorageWeakRef

import mediator_hf
from mediator_hf.runtime import expert_memory
from mediator_hf.runtime.expert_files import ExpertFiles
from mediator_hf.serving.api import metrics

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
PROMPT, LENGTH = "12+3 (aei)", 6


def serving(source=None, room=2):
    return reloadable(source or desks.merged(), expert_memory=room * expert_bytes())


def answer(client, name, **options):
    reply = client.completions.create(model=name, prompt=PROMPT, **{"max_tokens": LENGTH} | options)
    return reply.choices[0].text


def alone(name):
    return text(speaking.answers(stock(name), speaking.encoded(PROMPT), max_new_tokens=LENGTH)[0])


def assert_answers(client, *names):
    assert [answer(client, name) for name in names] == [*map(alone, names)]


def memory_of(client):
    return client.app.version.paged_experts.memory


def assert_all_is_released(client):
    wait_until(lambda: not any(page.users for page in [*memory_of(client).resident]))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(desks.merged(), tmp_path / "merged")


@pytest.fixture
def slow_file(monkeypatch):
    """Hold up the reading of desk-0's file. Return what says that it began, and what ends it."""
    begun, go_on, read = threading.Event(), threading.Event(), ExpertFiles.read

    def slowly(self, expert_id, *dtype):
        if expert_id in stored.expert_file(desks.merged(), "desk-0").name:
            begun.set()
            assert go_on.wait(PATIENCE)
        return read(self, expert_id, *dtype)

    monkeypatch.setattr(ExpertFiles, "read", slowly)
    yield begun, go_on
    go_on.set()


@pytest.mark.parametrize("settings", [{}, {"max_time": 600}], ids=["batched", "alone"])
def test_more_clients_than_there_is_room_for_get_their_own_answers(settings):
    names = [*NAMES, *NAMES[:3] * 4, "base"]
    assert len({*map(alone, NAMES)}) > len(NAMES) / 2
    with serving(room=3) as client, ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda name: answer(client, name, **configured(**settings)), names)
        assert list(answers) == [*map(alone, names)]
        assert metric(client, "expert_memory_bytes") == 3 * expert_bytes()
        assert metric(client, "expert_loads_total") - metric(client, "expert_drops_total") == 3
        assert_all_is_released(client)


def test_the_batch_keeps_no_expert_alive_that_was_dropped():
    with serving(room=1) as client:
        assert_answers(client, "desk-0")
        experts = client.app.version.paged_experts
        [page] = experts.memory.resident
        storages = [StorageWeakRef(d.right.untyped_storage()) for d in page.deltas.values()]
        assert_all_is_released(client)
        experts.claim([1]).release()
        wait_until(lambda: all(storage.expired() for storage in storages))


def test_a_slow_file_keeps_only_its_own_requests_waiting(slow_file):
    begun, go_on = slow_file
    with serving() as client, ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(answer, client, "desk-0")
        assert begun.wait(PATIENCE)
        assert_answers(client, "desk-1", "desk-2", "base")
        assert not waiting.done()
        go_on.set()
        assert waiting.result() == alone("desk-0")


def test_a_client_that_leaves_stops_waiting_for_room(slow_file):
    begun, go_on = slow_file
    with serving(room=1) as client, ThreadPoolExecutor(1) as thread:
        first = thread.submit(answer, client, "desk-0")
        assert begun.wait(PATIENCE)
        with closing(connection(client)) as link:
            link.request("POST", "/v1/completions", json.dumps({"model": "desk-1", "prompt": "a"}))
            wait_until(lambda: metric(client, "requests_waiting_for_memory") == 1)
        wait_until(lambda: metric(client, "requests_waiting_for_memory") == 0)
        go_on.set()
        assert first.result() == alone("desk-0") and metric(client, "expert_loads_total") == 1


@pytest.mark.parametrize(
    "options",
    [{}, configured(max_time=600), {"echo": True, "logprobs": 0, "max_tokens": 0}],
    ids=["batched", "alone", "scored"],
)
def test_a_request_that_has_its_experts_goes_on_while_all_others_must_wait(
    slow_file, monkeypatch, options
):
    monkeypatch.setattr(expert_memory, "MOST_OVERTAKINGS", 0)
    begun, go_on = slow_file
    with serving(room=1) as client, ThreadPoolExecutor(2) as threads:
        first = threads.submit(answer, client, "desk-0", **options)
        assert begun.wait(PATIENCE)
        second = threads.submit(answer, client, "desk-1")
        wait_until(lambda: metric(client, "requests_waiting_for_memory") == 1)
        go_on.set()
        assert first.result() == (PROMPT if "echo" in options else alone("desk-0"))
        assert second.result() == alone("desk-1")


def test_a_kept_file_that_can_no_longer_be_read_is_named(folder, tmp_path):
    path = stored.expert_file(folder, "desk-0")
    with serving(folder) as client, (tmp_path / "unreadable").open("wb") as unreadable:
        # A network file system also fails to read a file that another machine has deleted.
        path.unlink()
        kept = client.app.version.paged_experts.files.kept
        os.dup2(unreadable.fileno(), kept[path.stem.removeprefix("expert-")].fileno())
        with pytest.raises(openai.InternalServerError, match=f"{path.name} cannot be read"):
            answer(client, "desk-0")


def test_a_missing_or_damaged_file_fails_only_its_own_requests(folder):
    stored.expert_file(folder, "desk-0").unlink()
    stored.expert_file(folder, "desk-1").write_bytes(b"cut")
    with serving(folder) as client:
        for name, options in (
            ("desk-0", {"stream": True}),
            ("desk-1", {"echo": True, "logprobs": 0}),
        ):
            with pytest.raises(openai.InternalServerError, match=f"{name}.* cannot be") as failure:
                answer(client, name, **options)
            assert (failure.value.status_code, failure.value.code) == (503, "expert_unavailable")
            assert str(folder) not in str(failure.value)
        with pytest.raises(openai.BadRequestError, match="needs 3 experts at once"):
            answer(client, "merged", extra_body={"route": dict.fromkeys(NAMES[2:5], 1)})
        assert_answers(client, "desk-2", "desk-3")
        assert answer(client, "desk-4", echo=True, logprobs=0) == PROMPT + alone("desk-4")
        assert metric(client, "expert_load_failures_total") == 2
        assert_all_is_released(client)


def test_a_version_outlives_its_folder_and_shares_the_bound_with_the_next(folder, tmp_path):
    mediator_hf.remove(folder, expert="desk-0", out=tmp_path / "fewer")
    with serving(folder) as client:
        memory = memory_of(client)
        shutil.rmtree(folder)
        assert_answers(client, "desk-0", "desk-1")
        (tmp_path / "fewer").rename(folder)
        assert reload(client)[1]["changed"]
        assert_answers(client, "desk-2", "desk-3", "desk-1")
        assert memory_of(client) is memory and memory.nbytes == 2 * expert_bytes()

        # An expert that is new to the server is checked before its version is taken.
        shutil.rmtree(folder), shutil.copytree(desks.merged(), folder)
        stored.expert_file(folder, "desk-0").write_bytes(b"cut")
        assert reload(client)[0] == 409


def test_a_hub_version_downloads_what_it_needs_from_its_own_commit(tmp_path):
    mediator_hf.remove(desks.merged(), expert="desk-0", out=tmp_path / "fewer")
    with hub_stand_in.running(tmp_path) as hub:
        hub.add("me/desks", desks.merged())
        with serving("me/desks") as client:
            hub.add("me/desks", tmp_path / "fewer")
            assert_answers(client, "desk-0")
            assert reload(client)[1]["changed"]
            assert_answers(client, "desk-1")
            assert not reload(client)[1]["changed"]
        asked = {path.rpartition("/")[2] for path in hub.requests if "/expert-" in path}
        assert asked == {stored.expert_file(desks.merged(), name).name for name in NAMES[:2]}


def test_metrics_and_models_stay_short(monkeypatch):
    monkeypatch.setattr(metrics, "MOST_LABELS", 2)
    monkeypatch.setattr(metrics, "ANSWERS_FOR_A_LABEL", 2)
    with serving() as client:
        assert_answers(client, *(NAMES[number] for number in (5, 1, 1, 1, 2, 2, 3, 3)))
        wait_until(lambda: metric(client, "requests_total") == 8)
        counts = [metric(client, "requests_total", expert=n) for n in (*NAMES[1:3], "(others)")]
        assert counts == [2, 1, 5] and "desk-3" not in fetch(client, "/metrics")[1]

        reply = json.loads(fetch(client, "/v1/models?search=DESK-1&after=desk-0&limit=2")[1])
        found = [(entry["id"], entry["status"]["value"]) for entry in reply["data"]]
        assert found == [("desk-1", "loaded"), ("desk-10", "unloaded")] and reply["has_more"]
        assert [model.id for model in client.models.list()] == [*NAMES, "base"]
        assert {fetch(client, f"/v1/models?{q}")[0] for q in ("limit=0", "after=none")} == {400}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expert_memory": "lots"}, "must be a size"),
        ({"expert_memory": "1kB"}, "Give it at least that"),
        ({"expert_memory": "1GB", "engine": "vllm"}, "--expert-memory is not for"),
    ],
)
def test_a_bound_that_cannot_work_is_refused_at_the_start(options, message):
    with pytest.raises(mediator_hf.OptionError, match=message):
        mediator_hf.serve(desks.merged(), port=0, **options)
