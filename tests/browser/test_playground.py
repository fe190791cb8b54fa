"""Use the playground as a person does, and check it against stock models and `refit`."""

import codecs
import gzip
import json
import re
import shutil
import threading
from types import SimpleNamespace

import pytest
import speaking
import tiny
from playwright.sync_api import expect
from servers import LENGTH, Scripted, expert_text, fetch, in_process, reloadable, served, wait_until

import mediator_hf
from mediator_hf.cli import main
from mediator_hf.serving.api.access import Access
from mediator_hf.serving.api.keys import LimitedKey
from mediator_hf.serving.route_log import RouteLog

MATH, CODE = (tiny.prompts(name, 1, seed=7)[0] for name in ("math", "code"))
# A correction sticks only by words that are not redacted.
POEM = "Write a poem about my cat."
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>**&amp;**"
PHONE = {"viewport": {"width": 340, "height": 700}, "is_mobile": True, "has_touch": True}
PAGES = ("Chat", "Compare", "Review", "Corrections", "Merge")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def go_to(page, name):
    page.get_by_role("link", name=name).click()


def configure(page, system=""):
    press(page, "Settings")
    page.get_by_label("System prompt", exact=True).fill(system)
    page.get_by_label("Most tokens").fill(str(LENGTH))
    press(page, "Done")


def say(page, text):
    """Send a message, and return its turn."""
    turns = page.locator("#turns > li")
    page.get_by_label("Message", exact=True).fill(text)
    number = turns.count()
    press(page, "Send")
    return turns.nth(number)


def written(scope):
    """Wait for an answer to end, and return its text."""
    expect(scope.locator(".answer")).to_have_attribute("aria-busy", "false")
    return scope.locator(".written").text_content()


def pick(page, name):
    page.get_by_label("Search by name or purpose").fill(name)
    page.keyboard.press("Enter")


def correct(page, scope, name):
    press(scope, "Wrong expert")
    pick(page, name)
    expect(scope.locator(".recorded")).to_have_text(f"Should go to {name}")


def download(page, path):
    go_to(page, "Corrections")
    with page.expect_download() as started:
        press(page, "Download")
    started.value.save_as(path)
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]


def log_line(text, confidence, topic="math", **fields):
    line = {"expert": None, "routed_to": topic, "confidence": confidence, "read": text[:50]}
    line |= {"messages": [{"role": "user", "content": text}], "lead": topic, "route": {topic: 1}}
    return json.dumps(line | fields, ensure_ascii=False) + "\n"


def open_log(page, content, name="routes.jsonl"):
    go_to(page, "Review")
    file = {"name": name, "mimeType": "text/plain", "buffer": content}
    page.get_by_label("Route log", exact=True).set_input_files(file)
    expect(page.locator("#log-status")).to_contain_text(re.compile(rf"{name}: (?!reading)"))
    return page.locator("#log-list .card")


def test_a_chat_shows_each_turns_route_and_its_experts_answer(visit, server, model):
    page, messages = visit(server), speaking.chat("math")
    configure(page, messages[0]["content"])
    turn = say(page, messages[1]["content"])
    first = written(turn)
    assert first == expert_text("math", messages)
    route = model.route(**speaking.asked(messages))
    expect(turn.locator(".route .chip")).to_have_text(["math 1.00"])
    expect(turn.locator(".confidence b")).to_have_text(f"{int(100 * route.confidences[0] + 1e-3)}%")
    expect(turn.locator("q")).to_have_text(route.reasons[0].read)

    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": MATH}]
    assert written(say(page, MATH)) == expert_text("math", messages)


def test_an_answer_streams_and_can_be_stopped_or_fail(visit, scripted):
    page, go_on = visit(scripted), threading.Event()
    scripted.engine.say("The first half ", end=False)
    scripted.engine.script += [go_on, RuntimeError("out of memory")]
    try:
        stopped = say(page, MATH)
        expect(stopped.locator(".written")).to_contain_text("The first half")
        expect(stopped.locator(".confidence")).to_be_visible()
        press(page, "Stop")
        expect(stopped).to_contain_text("Stopped.")
    finally:
        go_on.set()
    expect(say(page, CODE).get_by_role("alert")).to_be_visible()
    expect(page.get_by_label("Message", exact=True)).to_have_value(CODE)
    expect(say(page, "7" * 600).get_by_role("alert")).to_contain_text("context")


def test_one_prompt_is_compared_under_the_router_an_expert_and_a_blend(visit, server):
    page, messages = visit(server), speaking.chat("math")
    configure(page, messages[0]["content"])
    press(say(page, messages[1]["content"]), "Compare")
    press(page, "Add an expert or blend")
    pick(page, "code")
    press(page, "Add an expert or blend")
    press(page, "Blend qa")
    press(page, "Blend math")
    page.get_by_label("Weight of qa").fill("3")
    press(page, "Use this blend")

    columns = page.get_by_role("article")
    expect(columns.locator("h3")).to_have_text(["Router", "code", "0.75 qa + 0.25 math"])
    blend = {"extra_body": {"route": {"qa": 0.75, "math": 0.25}}}
    expected = [expert_text("math", messages), expert_text("code", messages)]
    expected.append(served(server, messages, temperature=0, **blend))
    assert [written(column) for column in columns.all()] == expected
    expect(columns.last.locator(".chip")).to_have_text(["qa 0.75", "math 0.25"])
    assert len({column.bounding_box()["y"] for column in columns.all()}) == 1


def test_corrections_survive_a_reload_and_refit_learns_them(visit, server, tmp_path):
    page, file = visit(server), tmp_path / "corrections.jsonl"
    configure(page)
    turn = say(page, POEM)
    correct(page, turn, "code")
    # refit would refuse a second label for a prompt that differs only in its spacing.
    plain = log_line("", 0.1, messages=None, prompt=POEM.replace(" ", "  "))
    cards = open_log(page, (plain + log_line(CODE, 0.2, "code")).encode())
    expect(cards.first.locator(".recorded")).to_have_text("Should go to code")
    correct(page, cards.first, "qa")
    correct(page, cards.last, "math")
    page.reload()

    rows = download(page, file)
    assert rows == [
        {"expert": "qa", "prompt": POEM.replace(" ", "  ")},
        {"expert": "math", "messages": [{"role": "user", "content": CODE}]},
    ]
    old, new = str(speaking.merged()), str(tmp_path / "refitted")
    assert main(["refit", old, "--corrections", str(file), "--out", new]) == 0
    result = mediator_hf.diff(old, new, file, routes_only=True)
    assert [row.new.topic for row in result.rows] == ["qa", "math"] and result.changed("fixed")


def test_a_servers_own_log_is_reviewed_and_the_reloaded_version_answers(visit, tmp_path):
    folder, log = shutil.copytree(speaking.merged(), tmp_path / "merged"), tmp_path / "log.jsonl"
    with reloadable(folder) as server:
        server.app.route_log = RouteLog(log)
        parts = [{"role": "user", "content": [{"type": "text", "text": CODE}]}]
        for model, messages in (("qa", speaking.chat("qa")), ("merged", parts)):
            served(server, messages, model, max_tokens=1)
        wait_until(lambda: log.read_text().count("\n") == 2)
        page = visit(server)
        configure(page)
        cards = open_log(page, log.read_bytes())
        expect(cards.locator(".route .chip:first-child")).to_contain_text(["code", "qa"])
        expect(cards.last).to_contain_text("Chosen by the request")
        correct(page, cards.first, "math")
        download(page, file := tmp_path / "corrections.jsonl")

        mediator_hf.refit(speaking.merged(), corrections=file, out=folder, overwrite=True)
        result = mediator_hf.diff(speaking.merged(), folder, log, routes_only=True)
        assert [(row.old.topic, row.new.topic) for row in result.rows] == [
            ("qa", "qa"),
            ("code", "math"),
        ]
        status, reply = fetch(server, "/reload", "")
        assert status == 200
        go_to(page, "Chat")
        expect(say(page, CODE).locator(".route .chip")).to_have_text(["math 1.00"])
        expect(page.locator("#merge-figures code")).to_have_text(
            json.loads(reply)["system_fingerprint"]
        )


def test_tabs_share_corrections_and_a_renamed_merge_can_take_them(
    visit, scripted, monkeypatch, tmp_path
):
    page = visit(scripted)
    other = page.context.new_page()
    other.goto(page.url)
    for tab, text in ((page, MATH), (other, CODE)):
        tab.bring_to_front()
        correct(tab, open_log(tab, log_line(text, 0.3).encode()), "qa")
    expect(page.locator("#corrections-count")).to_have_text("2")
    press(other, "Undo")
    press(open_log(other, log_line("Gone?", 0.3, "legal").encode(), "old.jsonl"), "Right")
    expect(other.locator(".recorded")).to_have_text("Confirmed legal")

    monkeypatch.setattr(scripted.app.version.preparer, "name", "renamed")
    page.bring_to_front()
    go_to(page, "Corrections")
    press(page, "Move them here")
    expect(page.locator("#corrections-notices")).to_contain_text("leaves out 1 correction")
    file = tmp_path / "one.jsonl"
    assert [row["expert"] for row in download(page, file)] == ["qa"]
    [row] = mediator_hf.score_routes(speaking.merged(), file).rows
    assert (row.expert, row.reason.leader) == ("qa", "math")


def test_corrections_that_cannot_be_stored_still_download(visit, scripted, tmp_path):
    page = visit(scripted)
    page.add_init_script("indexedDB.open = () => { throw new Error('denied') }")
    page.reload()
    correct(page, open_log(page, log_line(MATH, 0.3).encode()), "base")
    expect(page.get_by_role("alert")).to_contain_text("would not store")
    assert [row["expert"] for row in download(page, tmp_path / "file.jsonl")] == ["base"]


def test_a_long_log_with_a_cut_last_line_opens_with_the_least_sure_first(visit, scripted):
    count = 40_000
    lines = [log_line(f"request é {n}", (n * 7919 + 5) % count / count) for n in range(count)]
    lines += [log_line("forced", None, "code"), "{not json\n", lines[3], log_line(" ", 0.0)]
    lines.append(log_line("unsure", "n/a"))
    # The cut falls inside a character.
    content = "".join(lines).encode() + log_line("é", 0.0).encode().partition(b"\xa9")[0]
    page = visit(scripted)
    cards = open_log(page, content)
    expect(page.locator("#log-status")).to_have_text(
        "routes.jsonl: 40,002 requests, 40,001 of them distinct. The last line is cut short, and "
        "was left out. Left out: 1 line with no valid JSON, from line 40,002. Left out: 2 lines "
        "with no valid route or no user's text, from line 40,004."
    )
    order = [f"request é {n}" for n in sorted(range(count), key=lambda n: (n * 7919 + 5) % count)]
    expect(cards.locator(".asked")).to_have_text(order[:20])
    press(page, "Next")
    expect(cards.locator(".asked")).to_have_text(order[20:40])
    press(cards.first, "Right")
    expect(cards.first).to_contain_text("Confirmed math")
    page.get_by_label("Hide reviewed").check()
    expect(page.locator("#log-list .pager")).to_contain_text("1 to 20 of 40,000")
    page.get_by_label("Search the requests").fill("39999 É")
    expect(cards.locator(".asked")).to_have_text(["request é 39999"])
    page.get_by_label("Search the requests").clear()
    page.get_by_label("Routed to").select_option("code")
    expect(cards).to_contain_text(["Chosen by the request"])


def test_a_log_reads_the_same_however_it_was_saved_or_says_why_not(visit, scripted):
    page, text = visit(scripted), log_line("café", 0.9) + log_line("thé", 0.2, "constructor")
    saved = {
        "windows.jsonl": codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode(),
        "unended.jsonl": text.strip().encode(),
        "rotated.jsonl.gz": gzip.compress(text.encode()),
    }
    for name, content in saved.items():
        cards = open_log(page, content, name)
        expect(page.locator("#log-status")).to_have_text(f"{name}: 2 requests, 2 of them distinct.")
        expect(cards.locator(".asked")).to_have_text(["thé", "café"])
    refused = {"wide": (text.encode("utf-16"), "UTF-8"), "table": (b"a,b\n1,2\n", "no routes")}
    for name, (content, cause) in refused.items():
        open_log(page, content, name)
        expect(page.locator("#log-status")).to_contain_text(cause)


def test_text_stays_text_and_every_page_fits_a_phone(visit, scripted, monkeypatch):
    text, version = MARKUP + "w" * 90, scripted.app.version
    experts = [expert | {"description": text} for expert in version.report["experts"]]
    monkeypatch.setattr(
        version, "report", version.report | {"experts": experts, "warnings": [text]}
    )
    monkeypatch.setattr(version.preparer, "name", text)
    scripted.engine.say(text)
    page = visit(scripted, color_scheme="dark", **PHONE)
    turn = say(page, text)
    assert written(turn) == turn.locator(".said").text_content() == text
    correct(page, turn, "base" if "base" not in turn.locator(".route").inner_text() else "math")
    press(turn, "Compare")
    assert written(page.get_by_role("article")) == text
    line = log_line(text, 0.5, text, why=text, probabilities={text: 0.5}, expert=text)
    open_log(page, line.encode()).get_by_text("Why").click()
    for name in PAGES:
        go_to(page, name)
        expect(page.locator("section:visible")).to_have_id(f"{name.lower()}-page")
        expect(page.locator("section:visible")).to_contain_text(MARKUP)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
    expect(page.locator("img, body script")).to_have_count(1)


def test_the_key_is_asked_for_and_all_works_by_keyboard(visit, model, tmp_path):
    engine = Scripted()
    engine.say("42")
    access = Access(keys=("main",), limited=(LimitedKey("app", "clé", ("math", "qa")),))
    with in_process(model, engine, access=access) as server:
        page = visit(server)

        def tab_to(target):
            expect(target).to_be_visible()
            for _ in range(30):
                page.keyboard.press("Tab")
                if target.evaluate("target => target === document.activeElement"):
                    return
            pytest.fail(f"Tab never reaches {target}")

        def enter(text=""):
            page.keyboard.type(text)
            page.keyboard.press("Enter")

        expect(page.get_by_label("API key")).to_be_focused()
        enter("wrong")
        expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
        enter("clé")
        expect(page.get_by_role("heading", level=1)).to_have_text("merged")
        page.reload()
        tab_to(page.get_by_label("Message", exact=True))
        enter(MATH)
        tab_to(wrong := page.get_by_role("button", name="Wrong expert"))
        enter()
        expect(page.locator(".option bdi")).to_have_text(["qa", "base"])
        enter("qa")
        expect(page.locator(".recorded")).to_have_text("Should go to qa")
        expect(wrong).to_be_focused()
        tab_to(page.get_by_role("link", name="Corrections"))
        enter()
        tab_to(page.get_by_role("button", name="Download"))
        with page.expect_download() as started:
            enter()
        assert started.value.suggested_filename == "corrections.jsonl"

        press(page, "Settings")
        press(page, "Forget the key")
        expect(page.get_by_label("API key")).to_be_focused()


def test_a_merge_with_no_router_or_chat_template_continues_plain_text(visit, server, monkeypatch):
    preparer = server.app.version.preparer
    monkeypatch.setattr(preparer.tokenizer, "chat_template", None)
    monkeypatch.setattr(preparer.config, "router", None)
    page = visit(server)
    configure(page)
    turn = say(page, MATH)
    [tokens] = speaking.answers(
        speaking.stock("math"), speaking.encoded(MATH), max_new_tokens=LENGTH
    )
    assert written(turn) == speaking.TOKENIZER.decode(tokens, skip_special_tokens=True)
    expect(turn.locator(".route")).to_have_text("math 1.00Chosen by the request")


def test_a_thousand_experts_can_be_searched_sorted_and_paged(visit, scripted, monkeypatch):
    version, names = scripted.app.version, [f"desk-{number}" for number in range(1000)]
    experts = [
        {"name": name, "description": f"On t{n}x.", "bytes": 2_500_000, "fidelity": 100 - n / 20}
        for n, name in enumerate(names)
    ]
    many = version.served(None)._replace(
        experts=names,
        config=SimpleNamespace(fallback="base", router={}),
        report=version.report | {"experts": experts, "model_bytes": 10**8},
    )
    monkeypatch.setattr(version, "served", lambda _: many)
    page = visit(scripted, "merge")
    cards = page.locator("#merge-list .card")
    expect(cards.locator("h3")).to_have_text(names[:24])
    press(page, "Next")
    expect(cards.locator("h3")).to_have_text(names[24:48])
    page.get_by_label("Order").select_option("fidelity")
    expect(cards.first.locator("h3")).to_have_text("desk-999")
    page.get_by_label("Search the experts").fill("T500X")
    expect(cards.locator("p, dd")).to_have_text(["On t500x.", "2.5 MB 2.5% of one model", "75.0"])

    card = open_log(page, log_line(MATH, 0.4, probabilities={"desk-700": 0.3}).encode())
    press(card, "Wrong expert")
    expect(page.locator(".option bdi")).to_have_text(["desk-700", *names[:7]])
    pick(page, "desk-99")
    expect(card.locator(".recorded")).to_have_text("Should go to desk-99")
